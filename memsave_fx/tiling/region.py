"""The callables that stand in a graph for a tiled region.

Each looks at the kernels that its code runs for the very inputs that it is given. If they show no
loop, it runs the code as it is. So a plan that has gone stale cannot cost a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from memsave_fx.compat import modes, private
from memsave_fx.compat.private import pytree
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.tensors import exact_kind_of, is_dense
from memsave_fx.ops.guard import GuardPolicy
from memsave_fx.tiling.calls import CONSTANTS, TracedCall, trace_function, trace_module
from memsave_fx.tiling.find import find_loop, largest_size
from memsave_fx.tiling.forward_grads import find_early
from memsave_fx.tiling.loop import Tiling
from memsave_fx.tiling.tiles import Compiler, TileLoop
from memsave_fx.trace.effects import OnlyKernels

Way = Callable[[Any], Any] | None
"""A function of the tuple of inputs; or None, to run the nodes as they are."""


class TracedGraph(OnlyKernels):
    """Some nodes of a graph, which run in a way that `prepare` makes from their kernels."""

    def __init__(self, graph: fx.Graph, prepare: Callable[[TracedCall], Way]) -> None:
        super().__init__()
        self._whole = _Code(graph)
        self._prepare = prepare
        self._ways = LRU[Way](16)

    def __call__(self, *inputs: Any) -> Any:
        leaves, spec = (inputs, None) if all(map(_is_leaf, inputs)) else pytree.tree_flatten(inputs)
        if spec is None or all(map(_is_leaf, leaves)):
            key = spec, modes.settings(), private.default_device(), *map(exact_kind_of, leaves)
            if run := self._ways.get(key, lambda: self._way_for(inputs)):
                return run(inputs)
        return self._whole(*inputs)

    def _way_for(self, inputs: Sequence[Any]) -> Way:
        trace = trace_function(self._whole, inputs)
        return None if trace is None else self._prepare(trace)

    def extra_repr(self) -> str:
        return self._whole.module.code.strip()


def tiled(tiling: Tiling, compiler: Compiler | None, policy: GuardPolicy, trace: TracedCall) -> Way:
    size = tiling.of(largest_size(trace.ops))
    if not (loop := find_loop(trace.ops, 0, size, is_stretch=tiling.is_stretch)):
        return None
    early = find_early(loop) if tiling.is_early else None
    return partial(trace.run, TileLoop(loop, size, compiler, policy, early).run)


class _Code:
    """A graph that is no submodule: it has no state, and fires no global hook."""

    def __init__(self, graph: fx.Graph) -> None:
        self.module = fx.GraphModule(nn.Module(), graph)

    def __call__(self, *inputs: Any) -> Any:
        return self.module.forward(*inputs)


def _is_leaf(value: Any) -> bool:
    return is_dense(value) if isinstance(value, Tensor) else type(value) in CONSTANTS


class TiledModule(nn.Module):
    """An opaque module, in tiles. It is traced at each call, as it may branch on its weights."""

    def __init__(self, policy: GuardPolicy, tiling: Tiling) -> None:
        super().__init__()
        self.policy, self.tiling = policy, tiling

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        trace = trace_module(module, args, kwargs) if torch.is_grad_enabled() else None
        if run := trace and tiled(self.tiling, None, self.policy, trace):
            return run((args, kwargs))
        return module(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"size={self.tiling.most}"
