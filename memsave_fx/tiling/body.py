"""Running the ops of a loop on one tile. For backward it leaves out what no gradient reads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from memsave_fx.ir.tensors import tensors_in
from memsave_fx.ops.guard import saving_instead
from memsave_fx.tiling.axis import Flow
from memsave_fx.tiling.cpu_kernels import faster_way, hollow, trims_keys
from memsave_fx.tiling.links import named_dims
from memsave_fx.tiling.loop import BIG, Crop, Loop, Port, Tile
from memsave_fx.tiling.rules import Rule, is_reshape, rule_for
from memsave_fx.tiling.whole import call_with
from memsave_fx.trace.dataflow import Op, Operand

aten = torch.ops.aten
_WORTH_SKIPPING = 2**16  # elements. A smaller kernel takes less time than the mode that skips it.

Adder = Callable[[int, Tensor, Tensor], None]
"""Takes a weight's position among the inputs, and the input and the gradient of its product."""


class _Caller:
    """Runs an op, with the sizes among its arguments changed to those of the tile."""

    def __init__(self, op: Op, flow: Flow, rule: Rule, faster: Callable[..., Any] | None) -> None:
        self._op, self._flow, self._resize, self._faster = op, flow, rule.resize, faster
        axis, whole = flow.results[0], op.results[0].shape
        self._shape = cache(lambda rows: axis.shape(whole, rows) if axis else list(whole))
        self._is_reshape, self._is_view = is_reshape(op), op.is_view
        # Most ops take their tensors first and need no change, which spares most of the Python.
        count = len(op.inputs)
        is_simple = op.args[:count] == op.inputs and not (rule.resize or faster or op.overwrites)
        self._rest = op.args[count:] if is_simple else None

    def __call__(
        self, operands: list[Tensor], rows: int, is_unread: bool = False, may_be_faster: bool = True
    ) -> Any:
        op = self._op
        if self._is_reshape:
            return operands[0].reshape(self._shape(rows))
        is_skipped = is_unread and not self._is_view
        is_skipped = is_skipped and (op.kernel.is_heavy or operands[0].numel() > _WORTH_SKIPPING)
        if self._rest is not None and not is_skipped:
            return op.func(*operands, *self._rest, **op.kwargs)
        args, kwargs = op.filled(operands)
        if self._faster and may_be_faster:
            return self._faster(op, is_unread, *args, **kwargs)
        if self._resize:
            self._resize(args, self._flow, self._shape(rows))
        with hollow(op, self._shape(rows)) if is_skipped else contextlib.nullcontext():
            return call_with(op, args, kwargs)


class _Instruction(NamedTuple):
    op: Op
    call: _Caller
    operands: list[Hashable]  # values of the body, and ports
    done: list[Hashable]  # what can go once it has run
    is_unread: bool  # whether backward does without the numbers of its result
    is_idle: bool  # whether no gradient depends on it, as for a metric
    selections: list[Port]  # its results, if the forward pass keeps them
    weight: int | None  # among the inputs, if it is a product that can add to that one's gradient


class Body:
    def __init__(self, loop: Loop, is_compiled: bool, keeps_selections: bool) -> None:
        self.loop = loop
        self.selections: list[Port] = []  # what selecting reductions have selected, and from where
        self.wanted: set[Operand] = set()  # by backward, or for the making of what it wants
        self.trims_keys = any(map(trims_keys, loop.body)) and not is_compiled
        self._instructions: list[_Instruction] = []
        read: set[Hashable] = {value for value, _ in loop.outputs}
        leading = {value for value, _ in loop.outputs if value.requires_grad}  # to a gradient
        for op, flow in reversed(loop.body.items()):
            rule = rule_for(op)
            assert rule
            is_idle = leading.isdisjoint(op.results)
            is_selected = keeps_selections and not is_idle and _is_worth_keeping(op, rule)
            # A second derivative needs the history of what the first one reads.
            is_selected &= not (op.results[0].requires_grad and op.results[0] in self.wanted)
            selections = list(zip(op.results, flow.results, strict=True)) if is_selected else []
            is_unread = rule.reads is not None and self.wanted.isdisjoint(op.results)
            is_unread &= all(v.dtype.is_floating_point or v.dtype.is_complex for v in op.results)
            if not is_idle:
                leading.update(op.inputs)
            if not (is_idle or is_selected):
                self.wanted.update(rule.reads(op) if rule.reads and is_unread else op.inputs)
            self.selections += selections
            operands = loop.keys_of(op)
            done = [*{*operands, *op.results} - read]
            call = _Caller(op, flow, rule, faster_way(op, is_compiled))
            weight = _weight_of(loop, op, flow)
            instruction = _Instruction(
                op, call, operands, done, is_unread, is_idle, selections, weight
            )
            self._instructions.insert(0, instruction)
            read.update(operands)

    def results(self, pieces: Sequence[Tensor], tile: Tile) -> list[Tensor]:
        """The outputs and then the selections, without autograd."""
        tensors: dict[Hashable, Tensor] = dict(zip(self.loop.inputs, pieces, strict=True))
        for instruction, part in zip(self._instructions, tile.parts, strict=True):
            operands = _cropped([tensors[key] for key in instruction.operands], part.crops)
            result = instruction.call(operands, part.rows)
            del operands
            _store(tensors, instruction, result)
            if instruction.selections:
                tensors.update(zip(instruction.selections, result, strict=True))
            del result
        return self._outputs(tensors, tile) + [tensors[port] for port in self.selections]

    def record(
        self,
        pieces: Sequence[Tensor],
        tile: Tile,
        add: Adder | None = None,
        for_results: bool = False,
        live: Mapping[Hashable, Tensor] | None = None,
    ) -> list[Any]:
        """The outputs with their history, from the inputs and then the selections.

        Only `for_results` are their numbers set. The gradient of a product's weight may be left
        to `add`, and not be returned by autograd. `live` has, by port, what the backward of such a
        product reads in place of a copy.
        """
        live = live or {}
        ports = self.loop.inputs + self.selections
        tensors: dict[Hashable, Tensor] = dict(zip(ports, pieces, strict=True))
        for instruction, part in zip(self._instructions, tile.parts, strict=True):
            op, call, keys, done, is_unread, is_idle, selections, weight = instruction
            if is_idle and not for_results:
                for key in done:
                    tensors.pop(key, None)
                continue
            operands = _cropped([tensors[key] for key in keys], part.crops)
            is_unread &= not for_results
            is_summed = add and weight is not None and all(t.requires_grad for t in operands[-2:])
            if selections:
                result = _select_again(op, operands[0], *(tensors[port] for port in selections))
            elif is_idle or not op.records_grad:
                with torch.no_grad():
                    result = call(operands, part.rows, may_be_faster=False)
            elif is_summed:
                operands[-1] = operands[-1].detach()
                # The hooks round the tile do not know the detached weight.
                pairs = [(operands[-1], live[keys[-1]])] if keys[-1] in live else ()
                with saving_instead(pairs) if pairs else contextlib.nullcontext():
                    result = call(operands, part.rows, is_unread)
                factor = operands[-2]
                if keys[-2] in live:
                    (factor,) = _cropped([live[keys[-2]]], part.crops[-2:-1])
                result.register_hook(partial(_unless_none, add, weight, factor.detach()))
                del factor
            else:
                result = call(operands, part.rows, is_unread)
            del operands
            _store(tensors, instruction, result)
            del result
        return self._outputs(tensors, tile)

    def _outputs(self, tensors: dict[Hashable, Tensor], tile: Tile) -> list[Any]:
        return _cropped([tensors.get(value) for value, _ in self.loop.outputs], tile.crops)


def _store(tensors: dict[Hashable, Tensor], instruction: _Instruction, result: Any) -> None:
    if isinstance(result, Tensor):
        tensors[instruction.op.results[0]] = result
    else:
        tensors.update(zip(instruction.op.results, tensors_in(result), strict=True))
    for key in instruction.done:
        del tensors[key]


def _cropped(tensors: list[Any], crops: Sequence[Crop | None]) -> list[Any]:
    for position, crop in enumerate(crops):
        if crop and tensors[position] is not None:
            tensors[position] = crop.axis.piece(tensors[position], crop.rows)
    return tensors


def _is_worth_keeping(op: Op, rule: Rule) -> bool:
    kept = sum(value.nbytes for value in op.results)
    return rule.selects and len(op.results) == 2 and kept <= BIG * op.inputs[0].nbytes


def _select_again(op: Op, source: Tensor, values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The results of a selecting reduction with their history, whose numbers may be unset."""
    if not op.results[0].requires_grad:
        return values, indices
    (dim,) = named_dims(op)
    places = indices if indices.dim() == source.dim() else indices.unsqueeze(dim)
    return source.gather(dim, places).view(values.shape), indices


def _weight_of(loop: Loop, op: Op, flow: Flow) -> int | None:
    """The position of a product's weight among the inputs."""
    if op.func not in (aten.mm.default, aten.addmm.default) or op.kwargs or flow.inputs[-1]:
        return None
    weight = op.inputs[-1]
    is_fit = op.records_grad and weight.dtype.is_floating_point
    return loop.inputs.index((weight, None)) if is_fit and weight not in loop.made else None


def _unless_none(add: Any, weight: Any, input: Tensor, grad: Tensor | None) -> None:
    if grad is not None:
        add(weight, input, grad)
