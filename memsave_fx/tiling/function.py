"""Functions of tiles as autograd sees them. The derivative of one is one too, to any order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from memsave_fx.compat import private
from memsave_fx.devices import checks
from memsave_fx.devices.context import Context
from memsave_fx.ops.guard import GuardPolicy, WithValues, saving_instead
from memsave_fx.tiling.loop import Loop, Port, Tile

Sums = dict[int, Any]
"""By position among the ports, what the tiles so far add up to; at first None."""


class TileFunction(Protocol):
    loop: Loop
    policy: GuardPolicy
    inputs: list[Port]
    outputs: list[Port]

    def each_tile(self, inputs: Sequence[Tensor]) -> Iterator[Tile]: ...

    def rows(self, tile: Tile) -> tuple[list[range], list[range]]:
        """Those of each input, and those of each output."""

    def for_backward(self, pieces: Sequence[Tensor], tile: Tile) -> Sequence[Tensor | None]:
        """The outputs with their history. Their numbers may be unset."""


def as_one_kernel(
    loop: Loop, kind: Hashable, function: Callable[..., list[Any]], tensors: Sequence[Any]
) -> list[Any]:
    """Calls a `function` of `tensors` alone, so that an evicting tape need not follow each tile."""
    run_as_kernel = getattr(private.innermost_mode(), "run_as_kernel", None)
    return run_as_kernel(loop, kind, function, tensors) if run_as_kernel else function(*tensors)


def pieces_of(tensors: Sequence[Any], ports: Sequence[Port], rows: Sequence[range]) -> list[Any]:
    return [
        axis.piece(tensor, own) if axis and tensor is not None else tensor
        for tensor, (_, axis), own in zip(tensors, ports, rows, strict=False)
    ]


def gather(
    sums: Sums, pieces: list[Any], ports: Sequence[Port], rows: Sequence[range], may_overlap: bool
) -> None:
    """Takes one piece for each port off the list, so that it is freed as soon as it is added."""
    for index, ((value, axis), own) in enumerate(zip(ports, rows, strict=True)):
        if (piece := pieces.pop(0)) is None:
            continue
        whole = sums[index]
        if axis is None and whole is None:
            wide = torch.float32 if piece.is_floating_point() else piece.dtype
            sums[index] = piece.to(torch.promote_types(piece.dtype, wide), copy=True)
        elif axis is None:
            whole.add_(piece)
        else:
            if whole is None:
                whole = sums[index] = piece.new_empty_strided(value.shape, value.packed_stride)
                if may_overlap:
                    whole.zero_()
            view = axis.view(whole, own)
            if axis.outer > 1:
                piece = piece.unflatten(axis.dim, view.shape[axis.dim :][:3])
            (view.add_ if may_overlap else view.copy_)(piece)


def edges(outputs: Sequence[Tensor | None]) -> list[GradientEdge | None]:
    """Where backward starts, so that the outputs themselves need not stay."""
    return [get_gradient_edge(t) if t is not None and t.requires_grad else None for t in outputs]


def differentiate(
    roots: Sequence[GradientEdge | None],
    pieces: Sequence[Tensor],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
    create_graph: bool,
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(roots, grads, strict=True) if pair[0] and pair[1] is not None]
    wanted = [piece for piece, need in zip(pieces, needs, strict=True) if need]
    if not pairs or not wanted:
        return [None] * len(pieces)
    starts, seeds = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(starts, wanted, seeds, None, create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]


def without_outer_hooks() -> contextlib.AbstractContextManager[Any]:
    """What a tile saves is gone before the next, so it is no business of any saved-tensor hooks."""
    return saving_instead(()) if private.saved_tensor_hooks() else contextlib.nullcontext()


def needed(ctx: Any) -> list[bool]:
    """For each tensor of a function, whether the running backward pass wants its gradient."""
    return [node is not None and private.will_run(node) for node, _ in ctx.next_functions]


@dataclass(eq=False, repr=False)
class _Derivative:
    """From the inputs of `function` and the gradients of its outputs, those of its inputs."""

    function: TileFunction
    needs: Sequence[bool]

    def __post_init__(self) -> None:
        self.loop, self.policy = self.function.loop, self.function.policy
        self.inputs = self.function.inputs + self.function.outputs
        self.outputs = self.function.inputs
        self.kind: Hashable = getattr(self.function, "kind", None), *self.needs

    def each_tile(self, inputs: Sequence[Tensor]) -> Iterator[Tile]:
        return self.function.each_tile(inputs)

    def rows(self, tile: Tile) -> tuple[list[range], list[range]]:
        inputs, outputs = self.function.rows(tile)
        return inputs + outputs, inputs

    def for_backward(self, pieces: Sequence[Tensor], tile: Tile) -> Sequence[Tensor | None]:
        leaves, grads = _requiring(pieces[: len(self.needs)], self.needs), pieces[len(self.needs) :]
        with torch.enable_grad():
            roots = edges(self.function.for_backward(leaves, tile))
        return differentiate(roots, leaves, self.needs, grads, torch.is_grad_enabled())

    def results(self, *given: Any) -> list[Tensor | None]:
        tensors = [None if tensor is None else tensor.detach() for tensor in given]
        sums: Sums = dict.fromkeys(range(len(self.outputs)))
        with without_outer_hooks():
            for tile in self.each_tile([tensor for tensor in tensors if tensor is not None]):
                read, made = self.rows(tile)
                found = [*self.for_backward(pieces_of(tensors, self.inputs, read), tile)]
                gather(sums, found, self.outputs, made, self.loop.has_windows)
        pairs = zip(sums.values(), self.outputs, strict=True)
        return [None if total is None else total.to(value.dtype) for total, (value, _) in pairs]


def differentiable_gradients(
    function: TileFunction,
    context: Context,
    inputs: Sequence[Any],
    needs: Sequence[bool],
    grads: Sequence[Any],
    live: Mapping[int, Tensor],
) -> Sequence[Tensor | None]:
    """Those of the `inputs`. With gradients on, they can be differentiated again.

    `live` has, by position, what backward reads in the place of an input that was changed unseen.
    That, and a batch of gradients, are rare enough to take one tile.
    """
    create_graph = torch.is_grad_enabled()
    if not live and not are_batched(grads):
        with context.entered(), torch.set_grad_enabled(create_graph):
            return _Differentiated.apply(_Derivative(function, needs), *inputs, *grads)
    tile = function.loop.cut(range(function.loop.rows))
    with context.entered(), torch.enable_grad():
        # On aliases, so that an input made from another is not differentiated twice.
        pairs = zip(inputs, map(live.get, range(len(inputs)), inputs), strict=True)
        aliases = [
            old if old is None else WithValues.apply(new, old.detach()) for old, new in pairs
        ]
        leaves = _requiring(aliases, needs)
        with saving_instead((leaves[position], tensor) for position, tensor in live.items()):
            pieces = pieces_of(leaves, function.inputs, function.rows(tile)[0])
            roots = edges(function.for_backward(pieces, tile))
    return differentiate(roots, leaves, needs, grads, create_graph)


def are_batched(grads: Sequence[Tensor | None]) -> bool:
    return any(grad is not None and private.is_batched(grad) for grad in grads)


def _requiring(tensors: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [
        tensor.detach().requires_grad_() if need and not tensor.requires_grad else tensor
        for tensor, need in zip(tensors, needs, strict=True)
    ]


class _Differentiated(private.Function):
    @staticmethod
    def forward(ctx: Any, derivative: _Derivative, *inputs: Any) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.derivative, ctx.context = derivative, Context([t for t in inputs if t is not None])
        # The user's code may write to a weight or to data before these are differentiated.
        ctx.claims = {
            position: checks.on_input(tensor, derivative.policy.subject)
            for position, tensor in enumerate(inputs[: len(derivative.needs)])
            if any(ctx.needs_input_grad) and tensor is not None and private.base_of(tensor).is_leaf
        }
        return tuple(as_one_kernel(derivative.loop, derivative.kind, derivative.results, inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_tensors, iter(needed(ctx))
        for position, claim in ctx.claims.items():
            claim.check(inputs[position])
        needs = [tensor is not None and next(wanted) for tensor in inputs]
        return None, *differentiable_gradients(
            ctx.derivative, ctx.context, inputs, needs, grads, {}
        )
