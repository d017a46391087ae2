"""Running a loop. It keeps its inputs, from which backward makes each tile again.

A loss may take its gradients in the forward pass instead. Backward then only scales them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from memsave_fx.compat import modes, private
from memsave_fx.devices.context import Context
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ops.guard import Guard, GuardPolicy, WithValues, saving_instead
from memsave_fx.tiling.cpu_kernels import faster_way, hollow
from memsave_fx.tiling.flow import RESHAPES, VIEWS, Axis, Flow
from memsave_fx.tiling.forward_grads import Early
from memsave_fx.tiling.loop import Loop, Port
from memsave_fx.trace.cost import adjusted
from memsave_fx.trace.dataflow import Op, Operand

aten = torch.ops.aten
# By what their backward reads. It need not wait for the result of such an op.
_READ_INPUTS = {aten.convolution, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mul, aten.div}
_READ_NO_NUMBERS = {aten.add, aten.sub, aten.neg, aten.where}

Values = dict[Operand, Tensor]
Sums = dict[int, Any]
"""By position among the ports, what the tiles so far add up to; at first None."""

Adder = Callable[[int, Tensor, Tensor], None]
"""Takes a weight's position among the inputs, and the input and the gradient of its product."""

Compiler = Callable[[Callable[..., Any], Sequence[Tensor]], Callable[..., Any]]
"""Makes a faster twin of a function of tensors, for tensors that are like the given ones."""


class _Instruction(NamedTuple):
    op: Op
    flow: Flow
    operands: list[Hashable]  # values of the body, and ports
    done: list[Hashable]  # what can go once it has run
    is_unread: bool
    is_idle: bool  # whether no gradient depends on it, as for a metric
    faster: Callable[..., Tensor] | None
    weight: int | None  # among the inputs, if it is a product that can add to that one's gradient


@dataclass(eq=False, repr=False)
class TileLoop:
    """A loop with its tiles."""

    loop: Loop
    _size: int  # of a tile, in elements
    _compiler: Compiler | None = None
    policy: GuardPolicy = field(default_factory=GuardPolicy)
    early: Early | None = None

    def __post_init__(self) -> None:
        loop = self.loop
        self.tiles = loop.tiles(self._size)
        largest = max((value.nbytes for value in loop.made), default=0)
        self.small = self.policy.small((value.nbytes for value, _ in loop.inputs), largest)
        self._instructions: list[_Instruction] = []
        self._compiled: dict[Hashable, tuple[Callable[..., Any], list[int]]] = {}
        read: set[Hashable] = {value for value, _ in loop.outputs}
        wanted: set[Operand] = set()  # by backward, or for the making of what it wants
        leading = {value for value, _ in loop.outputs if value.requires_grad}  # to a gradient
        for op, flow in reversed(loop.body.items()):
            is_idle = leading.isdisjoint(op.results)
            leading.update(() if is_idle else op.inputs)
            ports = zip(op.inputs, flow.inputs, strict=True)
            operands: list[Hashable] = [p[0] if p[0] in loop.made else p for p in ports]
            packet, result = op.func.overloadpacket, op.results[0]
            is_unread = packet in _READ_INPUTS | _READ_NO_NUMBERS and result not in wanted
            is_unread &= flow.results[0] is not None
            if not is_unread or packet in _READ_INPUTS:
                wanted.update(op.inputs)
            wanted.update(value for value in op.inputs if value.dtype == torch.bool)
            done = [*{*operands, *op.results} - read]
            faster = faster_way(op, bool(self._compiler))
            weight = _weight_of(loop, op, flow)
            instruction = _Instruction(op, flow, operands, done, is_unread, is_idle, faster, weight)
            self._instructions.insert(0, instruction)
            read.update(operands)

    @cached_property
    def _after_head(self) -> TileLoop:
        """The rest of the loop. Its tiles can be smaller, as they have no weight to read."""
        body = {op: flow for op, flow in self.loop.body.items() if op not in self.loop.head}
        return TileLoop(Loop((), body, (), self.loop.end), self._size // 8, self._compiler)

    def results(self, tensors: Values, may_split: bool = True) -> Values:
        """The outputs of the loop, without autograd."""
        if may_split and self.loop.head:
            for op in self.loop.head:
                whole = _call(op, op.filled([tensors[value] for value in op.inputs]))
                tensors[op.results[0]] = whole.detach()
            return tensors | self._after_head.results(tensors, may_split=False)
        inputs, found = [tensors[value] for value, _ in self.loop.inputs], dict[Operand, Any]()
        for tile in self.each_tile(inputs):
            given = self.pieces(inputs, tile)
            made = self._call((), lambda _, *x, t=tile: self.run_tile(x, t, False), given, tile, {})
            del given
            for port in self.loop.outputs:
                found[port[0]] = _gather(found.get(port[0]), made.pop(0), port, tile)
        return found

    def results_and_gradients(
        self, inputs: Sequence[Tensor], needs: Sequence[bool]
    ) -> tuple[dict[Operand, Tensor], list[Any]]:
        """With the gradients of `inputs` for a gradient of ones on the `early` output."""
        assert self.early
        loop, position = self.loop, self.early.output

        def both(tile: range, add: Adder, *given: Tensor) -> list[Tensor | None]:
            leaves = [t.detach().requires_grad_(need) for t, need in zip(given, needs, strict=True)]
            with torch.enable_grad(), saving_instead(()):  # which keeps outer hooks out
                made = self.run_tile(leaves, tile, True, add, for_results=True)
            roots, ones = _edges([made[position]]), [torch.ones_like(made[position])]
            made = [tensor.detach() for tensor in made]
            return made + _differentiate(roots, leaves, needs, ones, create_graph=False)

        results: Sums = dict.fromkeys(range(len(loop.outputs)))
        sums: Sums = dict.fromkeys(range(len(inputs)))
        for tile in self.each_tile(inputs):
            kind = *needs, "early"
            found = self._call(kind, partial(both, tile), self.pieces(inputs, tile), tile, sums)
            _gather_all(results, found, loop.outputs, tile)
            _gather_all(sums, found, loop.inputs, tile)
        return {value: results[i] for i, (value, _) in enumerate(loop.outputs)}, [*sums.values()]

    def run(self, tensors: dict[Operand, Tensor]) -> dict[Operand, Tensor]:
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

    def pieces(self, inputs: Sequence[Tensor], tile: range) -> list[Tensor]:
        pairs = zip(inputs, self.loop.inputs, strict=True)
        return [_piece(tensor, axis, tile) for tensor, (_, axis) in pairs]

    def run_tile(
        self,
        pieces: Sequence[Tensor],
        tile: range,
        for_grad: bool,
        add: Adder | None = None,
        for_results: bool = False,
        live: Mapping[Hashable, Tensor] | None = None,
    ) -> list[Any]:
        """With `for_grad` alone, it leaves out all that backward does not need.

        The gradient of a product's weight may be left to `add`, and not be returned by autograd.
        `live` has, by port, what the backward of such a product reads in place of a copy.
        """
        live = live or {}
        tensors: dict[Hashable, Tensor] = dict(zip(self.loop.inputs, pieces, strict=True))
        for op, flow, keys, done, is_unread, is_idle, faster, weight in self._instructions:
            is_unread &= not for_results
            if for_grad and is_idle and not for_results:
                for key in done:
                    tensors.pop(key, None)
                continue
            operands = [tensors[key] for key in keys]
            is_summed = add and weight is not None and operands[-1].requires_grad
            saving: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
            if is_summed := is_summed and operands[-2].requires_grad and not is_idle:
                operands[-1] = operands[-1].detach()
                if keys[-1] in live:  # the hooks round the tile do not know the detached weight
                    saving = saving_instead([(operands[-1], live[keys[-1]])])
            is_recorded = op.records_grad and not is_idle
            with saving:
                if faster and (is_recorded or not for_grad):
                    result = faster(op, for_grad and is_unread, *op.filled(operands))
                elif for_grad and not is_recorded:
                    with torch.no_grad():
                        result = _call_on_tile(op, flow, operands, tile)
                elif for_grad and is_unread and (axis := flow.results[0]):
                    with hollow(op, axis.shape(op.results[0].shape, tile)):
                        result = _call_on_tile(op, flow, operands, tile)
                else:
                    result = _call_on_tile(op, flow, operands, tile)
            if is_summed:
                factor = live.get(keys[-2], operands[-2]).detach()
                result.register_hook(partial(_unless_none, add, weight, factor))
                del factor
            if isinstance(result, Tensor):
                tensors[op.results[0]] = result
            else:
                tensors.update(zip(op.results, tensors_in(result), strict=True))
            del operands, result
            for key in done:
                del tensors[key]
        return [tensors.get(value) for value, _ in self.loop.outputs]

    def backward(
        self,
        pieces: Sequence[Tensor],
        live: dict[int, Tensor],
        needs: Sequence[bool],
        grads: Sequence[Any],
        sums: Sums,
        tile: range,
    ) -> list[Any]:
        """`live` has, by position, the present form of each of the `pieces` that is a copy."""
        positions = tuple(live)

        def differentiate(add: Adder, *given: Tensor) -> list[Tensor | None]:
            rest = iter(given[len(needs) :])
            pairs = zip(given, needs, strict=False)
            leaves = [piece.detach().requires_grad_(need) for piece, need in pairs]
            present = {position: next(rest) for position in positions}
            by_port: dict[Hashable, Tensor] = {self.loop.inputs[i]: present[i] for i in positions}
            with torch.enable_grad(), saving_instead((leaves[i], present[i]) for i in positions):
                roots = _edges(self.run_tile(leaves, tile, True, add, live=by_port))
            shares = [None if grad is None else next(rest) for grad in grads]
            return _differentiate(roots, leaves, needs, shares, create_graph=False)

        kind = positions, *needs, *(grad is None for grad in grads)
        tensors = [*pieces, *live.values(), *tensors_in(grads)]
        return self._call(kind, differentiate, tensors, tile, sums)

    def _call(
        self,
        kind: Hashable,
        function: Callable[..., Any],
        tensors: Sequence[Tensor],
        tile: range,
        sums: Sums,
    ) -> list[Any]:
        """`function` takes an `Adder`, and then `tensors`."""
        if not self._compiler:
            return function(partial(self._add_product, sums), *tensors)
        key = kind, tile == self.tiles[0], tile == self.tiles[-1]  # those between are alike
        if key not in self._compiled:
            weights = list[int]()
            traced = partial(_with_factors, function, weights)
            self._compiled[key] = self._compiler(traced, tensors), weights
        compiled, weights = self._compiled[key]
        found = compiled(*tensors)
        for weight in reversed(weights):
            self._add_product(sums, weight, found.pop(), found.pop())
        return found

    def _add_product(self, sums: Sums, weight: int, input: Tensor, grad: Tensor) -> None:
        """Autograd would make a whole gradient of the weight for every tile."""
        if (total := sums[weight]) is not None:
            total.addmm_(input.t(), grad)
        elif self.loop.inputs[weight][0].stride[-1] == 1:
            sums[weight] = input.t() @ grad
        else:
            sums[weight] = (grad.t() @ input).t()

    def each_tile(self, inputs: Sequence[Tensor]) -> Iterator[range]:
        """On fake tensors, the second tile stands for all up to the last."""
        if len(self.tiles) <= 3 or not any(map(private.is_fake, inputs)):
            yield from self.tiles
            return
        yield self.tiles[0]
        with adjusted(lambda kernel: kernel._replace(repeats=len(self.tiles) - 2)):
            yield self.tiles[1]
        yield self.tiles[-1]


def run_whole(ops: Sequence[Op], tensors: dict[Operand, Tensor], end: int, later: set[Op]) -> None:
    """Leaves in `tensors` what `later` ops read, and what is read after the position `end`."""
    pending = later | set(ops)
    for op in ops:
        with torch.set_grad_enabled(op.records_grad):
            result = _call(op, op.filled([tensors[value] for value in op.inputs]))
        tensors.update(zip(op.results, tensors_in(result), strict=True))
        del result
        pending.remove(op)
        for value in {*op.inputs, *op.results}:
            if value.last_read <= end and pending.isdisjoint(value.users):
                del tensors[value]


def _call_on_tile(op: Op, flow: Flow, operands: Sequence[Tensor], tile: range) -> Any:
    """Runs `op`, with the sizes among its arguments changed to those of the tile."""
    packet, axis = op.func.overloadpacket, flow.results[0]
    if axis and op.func in RESHAPES:
        return operands[0].reshape(axis.shape(op.results[0].shape, tile))
    if axis and packet is aten.expand:
        return operands[0].expand(axis.shape(op.results[0].shape, tile))
    if axis and (source := flow.inputs[0]) and source.rows != axis.rows:
        own, skipped = axis.within(tile), max(0, axis.rows.start - max(tile[0], source.rows[0]))
        return operands[0].narrow(axis.dim, skipped, len(own))
    args = op.filled(operands)
    if packet is aten.native_group_norm:
        args[0], args[3] = args[0].contiguous(), len(args[0])
    elif packet is aten.native_batch_norm:  # whose kernel is slow on a tensor with gaps
        args[0] = args[0].contiguous(memory_format=private.suggest_memory_format(args[0]))
    elif packet is aten.convolution and (source := flow.inputs[0]) and source.dim == 1:
        args[8] = args[0].size(1)  # the groups, as it is depthwise
    return _call(op, args)


def _call(op: Op, args: list[Any]) -> Any:
    if op.func in VIEWS:
        return args[0].reshape(op.results[0].shape)  # the layout may not be the traced one
    result = op.func(*args, **op.kwargs)
    return result.to(op.results[0].dtype) if op.overwrites else result


def _piece(whole: Tensor, axis: Axis | None, tile: range) -> Tensor:
    if axis is None:
        return whole
    view = axis.view(whole, tile)
    return view if axis.outer == 1 else view.flatten(axis.dim, axis.dim + 2)


def _gather(whole: Tensor | None, piece: Tensor, port: Port, tile: range) -> Tensor:
    """Adds the share of one tile to `whole`, which is None at first."""
    value, axis = port
    if axis is None:
        if whole is not None:
            return whole.add_(piece)
        wide = torch.float32 if piece.is_floating_point() else piece.dtype
        return piece.to(torch.promote_types(piece.dtype, wide), copy=True)
    if whole is None:
        whole = piece.new_empty_strided(value.shape, value.packed_stride)
    view = axis.view(whole, tile)
    view.copy_(piece if axis.outer == 1 else piece.unflatten(axis.dim, view.shape[axis.dim :][:3]))
    return whole


def _gather_all(sums: Sums, pieces: list[Any], ports: Sequence[Port], tile: range) -> None:
    """Takes one piece for each port off the list, so that it is freed as soon as it is added."""
    for index, port in enumerate(ports):
        if (piece := pieces.pop(0)) is not None:
            sums[index] = _gather(sums[index], piece, port, tile)


def _weight_of(loop: Loop, op: Op, flow: Flow) -> int | None:
    """The position of a product's weight among the inputs. Half precision is summed apart."""
    if op.func not in (aten.mm.default, aten.addmm.default) or op.kwargs or flow.inputs[-1]:
        return None
    weight = op.inputs[-1]
    is_fit = op.records_grad and weight.dtype in (torch.float32, torch.float64)
    return loop.inputs.index((weight, None)) if is_fit and weight not in loop.made else None


def _unless_none(add: Any, weight: Any, input: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        add(weight, input, grad)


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
        ctx.units, needs = None, ctx.needs_input_grad[1:]
        if tiled.early and any(needs) and not modes.is_capturing():
            found, ctx.units = tiled.results_and_gradients(inputs, needs)
        else:
            given = zip(tiled.loop.inputs, inputs, strict=True)
            found = tiled.results({value: tensor for (value, _), tensor in given})
        outputs = [value for value, _ in tiled.loop.outputs]
        ctx.mark_non_differentiable(*(found[v] for v in outputs if not v.requires_grad))
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        ctx.tiled, ctx.context = tiled, Context(inputs)
        ctx.guard = Guard(inputs, tiled.small, tiled.policy.subject)
        return tuple(found[value] for value in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tiled = ctx.tiled
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        copied, old = list(ctx.guard.copies), ctx.guard.as_they_were(inputs)
        is_batched = any(grad is not None and private.is_batched(grad) for grad in grads)
        units, ctx.units = ctx.units, None
        if (create_graph := torch.is_grad_enabled()) or is_batched:
            # One tile, on aliases, so that an input made from another is not differentiated twice.
            everything = range(tiled.tiles[0].start, tiled.tiles[-1].stop)
            with ctx.context.entered(), torch.enable_grad():
                aliases = list(map(WithValues.apply, inputs, map(Tensor.detach, old)))
                with saving_instead((aliases[i], inputs[i]) for i in copied):
                    roots = _edges(tiled.run_tile(aliases, everything, for_grad=True))
            return None, *_differentiate(roots, aliases, needs, grads, create_graph)

        reached = [position for position, grad in enumerate(grads) if grad is not None]
        is_early = units and reached == [tiled.early.output]
        if is_early and all(_is_same(old[i], inputs[i]) for i in copied):
            scale = partial(tiled.early.scaled, grad=grads[tiled.early.output])
            return None, *(None if unit is None else scale(i, unit) for i, unit in enumerate(units))

        del units
        ports, sums = tiled.loop.outputs, dict[int, Any].fromkeys(range(len(inputs)))
        with ctx.context.entered():
            for tile in tiled.each_tile(inputs):
                shares = [
                    None if grad is None else _piece(grad, axis, tile)
                    for grad, (_, axis) in zip(grads, ports, strict=True)
                ]
                live = {i: _piece(inputs[i], tiled.loop.inputs[i][1], tile) for i in copied}
                found = tiled.backward(tiled.pieces(old, tile), live, needs, shares, sums, tile)
                _gather_all(sums, found, tiled.loop.inputs, tile)
                del shares
        return None, *sums.values()


def _is_same(copy: Tensor, tensor: Tensor) -> bool:
    """Eager's backward would read a weight that was changed unseen since the forward pass."""
    return private.is_fake(tensor) or not tensor.is_floating_point() or torch.equal(copy, tensor)


def _edges(outputs: Sequence[Tensor | None]) -> list[GradientEdge | None]:
    """Where backward starts, so that the outputs themselves need not stay."""
    return [get_gradient_edge(t) if t is not None and t.requires_grad else None for t in outputs]


def _differentiate(
    roots: Sequence[GradientEdge | None],
    pieces: Sequence[Tensor],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
    create_graph: bool,
) -> list[Tensor | None]:
    pairs = [pair for pair in zip(roots, grads, strict=True) if pair[0] and pair[1] is not None]
    if not pairs:
        return [None] * len(pieces)
    edges, seeds = zip(*pairs, strict=True)
    wanted = [piece for piece, need in zip(pieces, needs, strict=True) if need]
    found = iter(torch.autograd.grad(edges, wanted, seeds, None, create_graph, allow_unused=True))
    return [next(found) if need else None for need in needs]
