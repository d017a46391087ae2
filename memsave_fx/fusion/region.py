"""The callable that stands in a graph for a run of ops that Inductor fuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.compat.private import pytree
from memsave_fx.errors import MemsaveError
from memsave_fx.fusion.inductor import compiled, to_graph
from memsave_fx.fusion.partition import partition
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ops import bits
from memsave_fx.ops.guard import Guard, GuardPolicy, saving_instead
from memsave_fx.tiling.calls import TracedCall
from memsave_fx.tiling.region import Way
from memsave_fx.tiling.whole import run_whole
from memsave_fx.trace.dataflow import Operand


def fused(mode: str | None, policy: GuardPolicy, trace: TracedCall) -> Way:
    """The kernels of `trace`, as one compiled function for forward and one for backward."""
    leaves = pytree.tree_leaves(trace.output)
    outputs = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Operand)))
    # Compiled outputs are new tensors, so in eager none may share memory or lie with gaps.
    are_new = all(v.root.op and v.numel and v.stride == v.packed_stride for v in outputs)
    if not are_new or not 0 < len(outputs) == len({value.root for value in outputs}):
        return None
    return _Fusion(trace, outputs, policy, mode)


class _Fusion:
    def __init__(
        self, trace: TracedCall, outputs: list[Operand], policy: GuardPolicy, mode: str | None
    ) -> None:
        self.trace, self.policy = trace, policy
        self.inputs, self.outputs = [*trace.inputs, *trace.others], outputs
        self.differentiable = [value for value in outputs if value.requires_grad]
        largest = max(value.nbytes for op in trace.ops for value in op.results)
        self.small = policy.small((value.nbytes for value in self.inputs), largest)
        # Backward also gets the small inputs as they are by then, and the outputs' gradients.
        given = *self.inputs, *(self.inputs[i] for i in self.small), *self.differentiable
        layouts = [value.layout for value in given]
        saved = [i for i, v in enumerate(outputs) if v.root.is_saved and v.dtype.is_floating_point]
        halves = partition(to_graph(self._joint, layouts), len(self.inputs), len(outputs), saved)
        self.forward, self.backward = (compiled(graph, mode) for graph in halves[:2])
        self.kept_inputs, self.kept_outputs, self.masks = halves[2:]
        self.saved_inputs = sorted({*self.kept_inputs, *self.small})

    def _joint(self, *tensors: Tensor) -> list[Tensor | None]:
        pairs = zip(self.inputs, tensors, strict=False)
        inputs = {v: tensor.detach().requires_grad_(v.requires_grad) for v, tensor in pairs}
        found, rest = dict(inputs), iter(tensors[len(inputs) :])
        with saving_instead((inputs[self.inputs[i]], next(rest)) for i in self.small):
            run_whole(self.trace.ops, found, 0, set())
        wanted, grads = [value for value in inputs if value.requires_grad], {}
        if self.differentiable:
            roots, leaves = [found[v] for v in self.differentiable], [inputs[v] for v in wanted]
            results = torch.autograd.grad(roots, leaves, [*rest], allow_unused=True)
            grads = dict(zip(wanted, results, strict=True))
        return [*map(found.__getitem__, self.outputs), *map(grads.get, inputs)]

    def __call__(self, arguments: Any) -> Any:
        tensors = *tensors_in(arguments), *self.trace.others.values()
        found = dict(zip(self.outputs, _Fused.apply(self, *tensors), strict=True))
        return pytree.tree_map_only(Operand, found.__getitem__, self.trace.output)

    def reached_from(self, outputs: Sequence[Operand]) -> set[Operand]:
        reached = set(outputs)
        for op in reversed(self.trace.ops):
            if any(value.requires_grad and value in reached for value in op.results):
                reached.update(op.inputs)
        return reached


class _Fused(private.Function):
    @staticmethod
    def forward(ctx: Any, fusion: _Fusion, *inputs: Tensor) -> tuple[Tensor, ...]:
        found, count = fusion.forward(*inputs), len(fusion.outputs)
        outputs, kept = [tensor.detach() for tensor in found[:count]], found[count:]
        ctx.layouts = [None] * len(kept)
        for index, tensor in enumerate(kept):
            if any(tensor is output for output in found[:count]):
                kept[index] = tensor = tensor.clone()  # the caller may change an output
            if index in fusion.masks and not tensor.storage_offset():
                kept[index], ctx.layouts[index] = bits.pack(tensor)
        pairs = zip(outputs, fusion.outputs, strict=True)
        ctx.mark_non_differentiable(*(tensor for tensor, value in pairs if not value.requires_grad))
        ctx.set_materialize_grads(False)
        kept[:0] = (outputs[index] for index in fusion.kept_outputs)
        ctx.layouts[:0] = [None] * len(fusion.kept_outputs)
        ctx.save_for_backward(*(inputs[index] for index in fusion.saved_inputs), *kept)
        small = (i for i, position in enumerate(fusion.kept_inputs) if position in fusion.small)
        kept_inputs = [inputs[position] for position in fusion.kept_inputs]
        ctx.guard = Guard(kept_inputs, small, fusion.policy.subject)
        ctx.fusion = fusion
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise MemsaveError(
                'Inductor\'s kernels have no double backward. Leave out compiler="inductor".'
            )
        fusion, saved = ctx.fusion, list(ctx.saved_tensors)
        given = {v: grad for v, grad in zip(fusion.outputs, grads, strict=True) if grad is not None}
        if not given:
            return (None,) * (1 + len(fusion.inputs))
        inputs = dict(zip(fusion.saved_inputs, saved, strict=False))
        old = ctx.guard.as_they_were([inputs[i] for i in fusion.kept_inputs])
        pairs = zip(saved[len(inputs) :], ctx.layouts, strict=True)
        kept = [bits.unpack(tensor, layout) if layout else tensor for tensor, layout in pairs]
        seeds = [
            given[v] if v in given else torch.zeros(v.shape, dtype=v.dtype, device=v.device)
            for v in fusion.differentiable
        ]
        found = fusion.backward(*old, *kept, *(inputs[i] for i in fusion.small), *seeds)
        if len(given) < len(seeds):
            reached = fusion.reached_from([*given])
            found = [g if v in reached else None for v, g in zip(fusion.inputs, found, strict=True)]
        return None, *found
