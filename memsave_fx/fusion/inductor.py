"""A graph of aten ops that Inductor compiles when it first runs on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from memsave_fx.compat import modes, private
from memsave_fx.errors import MemsaveError
from memsave_fx.fusion.partition import results_of
from memsave_fx.fusion.reductions import IN_TWO_STAGES
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.tensors import Layout, tensors_in
from memsave_fx.ir.trace import Kernel
from memsave_fx.trace.cost import adjusted, describe_kernel
from memsave_fx.trace.kernels import Signature
from memsave_fx.trace.traits import Trait, traits_of

_known = LRU["Compiled"](4096)  # a model repeats the same few many times


def check_toolchain() -> None:
    if not private.has_cpp_compiler():
        raise MemsaveError(
            'compiler="inductor" needs a C++ compiler on a CPU, and none was found. Install g++ or '
            "clang++, or point CXX to one, or leave the option out."
        )


def to_graph(function: Callable[..., Any], layouts: Sequence[Layout]) -> fx.Graph:
    """`function`, and any backward pass that it runs, in the ops that Inductor fuses."""

    def trace() -> fx.GraphModule:
        with private.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            fakes = [private.fake_empty(mode, *layout) for layout in layouts]
            decompositions = IN_TWO_STAGES | private.inductor_decompositions()
            return make_fx(lambda args: function(*args), decompositions)(fakes)

    with private.compile_lock():
        traced = modes.apart(trace).graph
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in traced.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            copies[node] = copies[node.all_input_nodes[0]]
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def compiled(graph: fx.Graph, mode: str | None) -> Compiled:
    """`graph` returns a list of tensors, or Nones."""
    graph.eliminate_dead_code()
    module = fx.GraphModule(torch.nn.Module(), graph)
    layouts = tuple(Layout.of(node.meta["val"]) for node in graph.find_nodes(op="placeholder"))
    key = module.code, layouts, mode, modes.kernel_settings()
    return _known.get(key, lambda: Compiled(module, layouts, mode))


def compile_function(
    function: Callable[..., Any], examples: Sequence[Tensor], mode: str | None
) -> Compiled:
    return compiled(to_graph(function, [Layout.of(tensor) for tensor in examples]), mode)


class Compiled:
    def __init__(self, module: fx.GraphModule, layouts: tuple[Layout, ...], mode: str | None):
        self._module, self._layouts = module, layouts
        self._compile = partial(private.inductor, module, layouts, mode)
        self._results = results_of(module.graph)
        self._made = {node: Layout.of(node.meta["val"]) for node in self._results if node}
        self._function: Callable[..., Any] | None = None

    def __call__(self, *tensors: Tensor) -> list[Any]:
        pairs = zip(tensors, self._layouts, strict=True)
        args = [in_layout(tensor.detach(), layout) for tensor, layout in pairs]
        if any(map(private.is_fake, args)):
            return self._pretend(args[0])
        if self._function is None:
            with private.compile_lock():
                self._function = modes.apart(self._compile)
        with torch.no_grad(), modes.no_autocast():
            found = self._function(*args)
        results = zip(self._results, found, strict=True)
        return [node and in_layout(tensor, self._made[node]) for node, tensor in results]

    def _pretend(self, like: Tensor) -> list[Any]:
        """Shows the analysis the results, and one kernel that stands for all of Inductor's."""
        made = {
            node: like.new_empty_strided(shape, stride, dtype=dtype, device=device)
            for node, (shape, stride, dtype, device) in self._made.items()
        }
        with adjusted(lambda kernel: self._description):
            like.new_empty(0)
        return [node and made[node] for node in self._results]

    @cached_property
    def _description(self) -> Kernel:
        """The workspace is a guess, for when no probe has run."""
        result_bytes = sum(layout.nbytes for layout in self._made.values())
        # A tile may be a view with gaps, of which a kernel reads only the elements.
        moved = result_bytes + sum(i.shape.numel() * i.dtype.itemsize for i in self._layouts)
        heavy: list[Kernel] = []
        largest = workspace = 0
        for node in (node for node in self._module.graph.nodes if private.is_aten(node.target)):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda given: given.meta["val"])
            own = sum(tensor.nbytes for tensor in tensors_in((args, node.meta["val"])))
            kernel = describe_kernel(node.target, args, kwargs, node.meta["val"])
            if kernel.is_heavy:  # which reads and writes whole tensors between Inductor's own
                heavy.append(kernel)
                workspace += 2 * sum(tensor.nbytes for tensor in tensors_in(node.meta["val"]))
            elif Trait.REDUCTION in traits_of(node.target):  # which takes another pass
                largest, moved = max(largest, own), moved + own // 2
        signature = Signature(self, self._layouts, (), result_bytes)
        moved, flops = moved + sum(k.moved for k in heavy), sum(k.flops for k in heavy)
        is_half, workspace = any(kernel.is_half for kernel in heavy), workspace + largest
        return Kernel("inductor", moved, flops, bool(heavy), False, is_half, workspace, signature)


def in_layout(tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.stride() == layout.stride:
        return tensor
    sizes = zip(layout.shape, layout.stride, tensor.stride(), strict=True)
    if all(size == 1 or wanted == found for size, wanted, found in sizes):
        return tensor.as_strided(layout.shape, layout.stride).detach()
    own = tuple(slice(None if step else 1) for step in layout.stride)  # of an expanded tensor
    copy = tensor.new_empty_strided(layout.shape, layout.stride)
    copy[own] = tensor[own]
    return copy
