"""Running a loop. It keeps its inputs, from which backward makes each tile again.

A loss may take its gradients in the forward pass instead. Backward then only scales them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import modes, private
from memsave_fx.devices import checks, kernels
from memsave_fx.devices.context import Context
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ir.trace import Kernel
from memsave_fx.ops.guard import Guard, GuardPolicy, saving_instead
from memsave_fx.tiling.body import Adder, Body
from memsave_fx.tiling.cpu_kernels import with_trimmed_keys
from memsave_fx.tiling.forward_grads import Early
from memsave_fx.tiling.function import (
    Sums,
    are_batched,
    as_one_kernel,
    differentiable_gradients,
    differentiate,
    edges,
    gather,
    needed,
    pieces_of,
    without_outer_hooks,
)
from memsave_fx.tiling.loop import Loop, Tile
from memsave_fx.tiling.whole import call_whole, run_whole
from memsave_fx.trace.cost import adjusted
from memsave_fx.trace.dataflow import Operand

Values = dict[Operand, Tensor]

Compiler = Callable[[Callable[..., Any], Sequence[Tensor]], Callable[..., Any]]
"""Makes a faster twin of a function of tensors, for tensors that are like the given ones."""


@dataclass(eq=False, repr=False)
class TileLoop:
    """A loop with its tiles. Its `inputs` are those of backward, which end with the selections."""

    loop: Loop
    _size: int  # of a tile, in elements
    _compiler: Compiler | None = None
    policy: GuardPolicy = field(default_factory=GuardPolicy)
    early: Early | None = None

    def __post_init__(self) -> None:
        loop = self.loop
        self.tiles = [loop.cut(rows) for rows in loop.tiles(self._size)]
        keeps_selections = not (self.early or loop.head or loop.has_windows)
        self.body = Body(loop, bool(self._compiler), keeps_selections)
        self.inputs, self.outputs = loop.inputs + self.body.selections, loop.outputs
        largest = max((value.nbytes for value in loop.made), default=0)
        self.small = self.policy.small((value.nbytes for value, _ in loop.inputs), largest)
        self._stays: dict[int, bool] = {}  # by the position of an input, as in the first step
        self._compiled: dict[Hashable, tuple[Callable[..., Any], list[int]]] = {}

    def run(self, tensors: Values) -> Values:
        """Takes the values from outside, and returns them with those that are read later."""
        loop = self.loop
        with modes.no_autocast():  # the trace has its casts
            run_whole(loop.before, tensors, loop.end, {*loop.body, *loop.after})
            with torch.set_grad_enabled(loop.is_differentiated):
                results = _Tiled.apply(self, *(tensors[value] for value, _ in loop.inputs))
            tensors.update(zip((value for value, _ in loop.outputs), results, strict=True))
            del results
            run_whole(loop.after, tensors, loop.end, set())
        return tensors

    def has_changed(self, position: int, copy: Tensor, input: Tensor, is_weight: bool) -> bool:
        """Whether an input was written unseen since the forward pass, as eager would then read it.

        To compare makes the host wait for a GPU. So data that the first step left alone is taken to
        be unchanged, and a check raises an error if it is not. A weight is always compared, since a
        clamp may begin to change it at any step.
        """
        if private.is_fake(input):
            return False
        if not (is_weight or input.is_cpu or input.is_complex()) and self._stays.get(position):
            checks.on_copy(copy, self.policy.subject).check(input)
            return False
        is_same = torch.equal(copy, input)
        self._stays.setdefault(position, is_same)
        return not is_same

    def each_tile(self, inputs: Sequence[Tensor]) -> Iterator[Tile]:
        """On fake tensors, the largest of the tiles between the first and last stands for them."""
        if not any(map(private.is_fake, inputs)):
            yield from self.tiles
            return
        first, *rest = self.tiles
        counts = [(first, 1), *((tile, 1) for tile in rest[-1:])]
        if between := rest[:-1]:
            counts.insert(1, (max(between, key=lambda tile: tile.size), len(between)))
        outer = private.backward_pass_id()

        def priced(count: int, kernel: Kernel) -> Kernel:
            """The kernels of a tile's own backward pass take no Python."""
            is_interpreted = not self._compiler and private.backward_pass_id() == outer
            kernel = with_trimmed_keys(kernel) if self.body.trims_keys else kernel
            return kernel._replace(repeats=count, is_interpreted=is_interpreted)

        for tile, count in counts:
            with adjusted(partial(priced, count)):
                yield tile

    def rows(self, tile: Tile) -> tuple[list[range], list[range]]:
        return tile.inputs + [tile.rows] * len(self.body.selections), tile.outputs

    def for_backward(self, pieces: Sequence[Tensor], tile: Tile) -> Sequence[Tensor | None]:
        return self.body.record(pieces, tile)

    @cached_property
    def _after_head(self) -> TileLoop:
        """The rest of the loop. Its tiles can be smaller, as they have no weight to read."""
        body = {op: flow for op, flow in self.loop.body.items() if op not in self.loop.head}
        return TileLoop(Loop((), body, (), self.loop.end), self._size // 8, self._compiler)

    def results(self, *inputs: Tensor) -> list[Tensor]:
        """The outputs of the loop and then the selections, without autograd."""
        if not self.loop.head:
            return self._results_of_tiles(inputs)
        tensors = {value: tensor for (value, _), tensor in zip(self.inputs, inputs, strict=True)}
        for op in self.loop.head:
            tensors[op.results[0]] = call_whole(op, tensors).detach()
        rest = self._after_head
        found = rest._results_of_tiles([tensors[value] for value, _ in rest.loop.inputs])
        tensors.update(zip((value for value, _ in rest.outputs), found, strict=False))
        return [tensors[value] for value, _ in self.outputs]

    def _results_of_tiles(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        selections = self.body.selections
        ports = self.outputs + selections
        sums: Sums = dict.fromkeys(range(len(ports)))

        def results(tile: Tile, _: Adder, *pieces: Tensor) -> list[Tensor]:
            return self.body.results(pieces, tile)

        for tile in self.each_tile(inputs):
            found = self._call((), results, pieces_of(inputs, self.inputs, tile.inputs), tile, {})
            gather(
                sums, found, ports, tile.outputs + [tile.rows] * len(selections), may_overlap=False
            )
        return [*sums.values()]

    def results_and_gradients(self, needs: Sequence[bool], *inputs: Tensor) -> list[Any]:
        """The outputs, and then the inputs' gradients for one of ones on the `early` output."""
        assert self.early
        position = self.early.output

        def both(tile: Tile, add: Adder, *given: Tensor) -> list[Tensor | None]:
            leaves = [t.detach().requires_grad_(need) for t, need in zip(given, needs, strict=True)]
            with torch.enable_grad(), without_outer_hooks():
                made = self.body.record(leaves, tile, add, for_results=True)
            roots, ones = edges([made[position]]), [torch.ones_like(made[position])]
            made = [tensor.detach() for tensor in made]
            return made + differentiate(roots, leaves, needs, ones, create_graph=False)

        results: Sums = dict.fromkeys(range(len(self.outputs)))
        sums: Sums = dict.fromkeys(range(len(inputs)))
        for tile in self.each_tile(inputs):
            kind = *needs, "early"
            found = self._call(kind, both, pieces_of(inputs, self.inputs, tile.inputs), tile, sums)
            gather(results, found, self.outputs, tile.outputs, may_overlap=False)
            gather(sums, found, self.inputs, tile.inputs, self.loop.has_windows)
        return [*results.values(), *sums.values()]

    def gradients(
        self, needs: Sequence[bool], positions: Sequence[int], *tensors: Any
    ) -> list[Any]:
        """Takes the inputs, the gradients of the outputs, and then some inputs as they are now.

        Those are the ones at `positions`, which are given first as copies from the forward pass.
        """
        inputs, rest = tensors[: len(needs)], tensors[len(needs) :]
        grads, live = rest[: len(self.outputs)], rest[len(self.outputs) :]

        def of_tile(tile: Tile, add: Adder, *given: Tensor) -> list[Tensor | None]:
            rest = iter(given[len(needs) :])
            pairs = zip(given, needs, strict=False)
            leaves = [piece.detach().requires_grad_(need) for piece, need in pairs]
            present = {position: next(rest) for position in positions}
            by_port: dict[Hashable, Tensor] = {self.inputs[i]: present[i] for i in positions}
            saves = [(leaves[position], present[position]) for position in positions]
            with torch.enable_grad(), saving_instead(saves) if saves else without_outer_hooks():
                roots = edges(self.body.record(leaves, tile, add, live=by_port))
            shares = [None if grad is None else next(rest) for grad in grads]
            return differentiate(roots, leaves, needs, shares, create_graph=False)

        kind = positions, *needs, *(grad is None for grad in grads)
        sums: Sums = dict.fromkeys(range(len(inputs)))
        for tile in self.each_tile(inputs):
            read, made = self.rows(tile)
            given = pieces_of(inputs, self.inputs, read)
            for position, tensor in zip(positions, live, strict=True):
                given += pieces_of([tensor], [self.inputs[position]], [read[position]])
            given += tensors_in(pieces_of(grads, self.outputs, made))
            found = self._call(kind, of_tile, given, tile, sums)
            del given
            gather(sums, found, self.inputs, read, self.loop.has_windows)
        return [*sums.values()]

    def _call(
        self,
        kind: Hashable,
        function: Callable[..., Any],
        tensors: Sequence[Tensor],
        tile: Tile,
        sums: Sums,
    ) -> list[Any]:
        """`function` takes the tile, an `Adder`, and then `tensors`."""
        if not self._compiler:
            return function(tile, partial(self._add_product, sums), *tensors)
        key = kind, tile.parts, tile.crops, *map(len, tile.inputs)
        if key not in self._compiled:
            weights = list[int]()
            traced = partial(_with_factors, partial(function, tile), weights)
            self._compiled[key] = self._compiler(traced, tensors), weights
        compiled, weights = self._compiled[key]
        found = compiled(*tensors)
        for weight in reversed(weights):
            self._add_product(sums, weight, found.pop(), found.pop())
        return found

    def _add_product(self, sums: Sums, weight: int, input: Tensor, grad: Tensor) -> None:
        """Autograd would make a whole gradient of the weight for every tile."""
        if self.inputs[weight][0].stride[-1] == 1:
            sums[weight] = kernels.plus_product(sums[weight], input.t(), grad)
        else:
            total = None if sums[weight] is None else sums[weight].t()
            sums[weight] = kernels.plus_product(total, grad.t(), input).t()


def _with_factors(function: Callable[..., Any], weights: list[int], *tensors: Tensor) -> list[Any]:
    """A compiled function changes no tensor, so it returns what its caller is to add up."""
    factors = list[Tensor]()

    def note(weight: int, input: Tensor, grad: Tensor) -> None:
        weights.append(weight)
        factors.extend((grad, input))

    return function(note, *tensors) + factors


class _Tiled(private.Function):
    @staticmethod
    def forward(ctx: Any, tiled: TileLoop, *inputs: Tensor) -> tuple[Tensor, ...]:
        needs, count = ctx.needs_input_grad[1:], len(tiled.outputs)
        is_early = tiled.early and any(needs) and not modes.is_capturing()
        function = partial(tiled.results_and_gradients, needs) if is_early else tiled.results
        found = as_one_kernel(tiled.loop, is_early and needs, function, inputs)
        outputs, rest = found[:count], found[count:]
        ctx.units, selections = (rest, []) if is_early else (None, rest)
        pairs = zip(outputs, tiled.outputs, strict=True)
        ctx.mark_non_differentiable(*(t for t, (value, _) in pairs if not value.requires_grad))
        ctx.set_materialize_grads(False)
        pairs = zip(inputs, tiled.loop.inputs, strict=True)
        saved = [tensor if value in tiled.body.wanted else None for tensor, (value, _) in pairs]
        ctx.save_for_backward(*saved, *selections)
        ctx.tiled, ctx.context = tiled, Context(inputs)
        ctx.guard = Guard(saved, tiled.small, tiled.policy.subject)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tiled, count = ctx.tiled, len(ctx.tiled.loop.inputs)
        pairs = zip(ctx.saved_tensors, tiled.inputs, strict=True)
        inputs = [_zeros(value) if tensor is None else tensor for tensor, (value, _) in pairs]
        needs = needed(ctx) + [False] * len(tiled.body.selections)
        copied, old = list(ctx.guard.copies), ctx.guard.as_they_were(inputs)
        units, ctx.units = ctx.units, None
        is_plain = not (torch.is_grad_enabled() or are_batched(grads))
        reached = [position for position, grad in enumerate(grads) if grad is not None]
        is_early = is_plain and units and reached == [tiled.early.output]
        # Comparing makes the host wait for a GPU, so there it is done only where it must be.
        live = {
            position: inputs[position]
            for position in copied
            if (is_plain and not is_early and not inputs[position].is_cpu)
            or tiled.has_changed(
                position, old[position], inputs[position], position in ctx.guard.weights
            )
        }
        if is_early and not live:
            scale = partial(tiled.early.scaled, grad=grads[tiled.early.output])
            return None, *(None if unit is None else scale(i, unit) for i, unit in enumerate(units))
        del units
        if not is_plain:
            # The history is that of the inputs themselves, and not that of their copies.
            given = [old[i] if i in live else tensor for i, tensor in enumerate(inputs)]
            return None, *differentiable_gradients(tiled, ctx.context, given, needs, grads, live)[
                :count
            ]
        function, tensors = (
            partial(tiled.gradients, needs, (*live,)),
            (*old, *grads, *live.values()),
        )
        with ctx.context.entered():
            return None, *as_one_kernel(tiled.loop, ((*live,), *needs), function, tensors)[:count]


@torch.inference_mode(False)
def _zeros(value: Operand) -> Tensor:
    """In the place of an input whose numbers backward does not read. It takes no memory."""
    return torch.zeros((), dtype=value.dtype, device=value.device).expand(value.shape)
