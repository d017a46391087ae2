"""Writes a recurrent layer out in pieces along time, each of which a plan can replay alone."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.options import Options
from memsave_fx.passes.respell import call_beside, nodes_of, retarget
from memsave_fx.trace.observe import Traced

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def offer(traced: Traced, options: Options, count: int, taken: Form) -> Form:
    """Offers `count` pieces for each layer that is in no region of `taken`."""
    inside = {name for region in taken for name in region.nodes}
    found = []
    for node in nodes_of(traced, options):
        args: Any = node.args
        if node.target not in _RECURRENT or node.name in inside or node.kwargs:
            continue
        # Not so for packed sequences. The rate of dropout may be one that Dynamo left open.
        if not all(type(arg) in (bool, int) for arg in (*args[3:5], *args[6:])):
            continue
        layers, dropout, train, is_both_ways, is_turned = args[4:]
        sequence = traced.calls[node.name].tensors[0] if node.name in traced.calls else None
        # cuDNN has a random stream of its own, and wants all the weights of a layer together.
        is_on_cpu = sequence is not None and sequence.device.type == "cpu"
        if sequence and (is_on_cpu or not (is_both_ways or (train and dropout and layers > 1))):
            numbers = min(count, sequence.shape[is_turned]), 1 if is_on_cpu else layers
            found.append(Candidate(Kind.PIECES, (node.name,), numbers))
    return tuple(found)


def emit(node: fx.Node, candidate: Candidate) -> None:
    args: Any = node.args
    sequence, first, weights, has_biases, layers, dropout, train, is_both_ways, is_turned = args
    count, depth = candidate.numbers
    kind = node.target.__name__  # type: ignore[union-attr]
    call, item = partial(call_beside, node), partial(call_beside, node, operator.getitem)
    first = first if kind == "lstm" else [first]
    ways = 2 if is_both_ways else 1
    each = len(weights) // (layers * ways)
    lasts = []

    def run(pieces: list[fx.Node], row: int, is_reversed: bool) -> fx.Node:
        state, outputs = [item(part, slice(row, row + depth)) for part in first], []
        own = list(weights[row * each : (row + depth) * each])
        for piece in reversed(pieces) if is_reversed else pieces:
            results = call(recur, kind, piece, state, own, has_biases, train, is_reversed)
            output, *state = (item(results, index) for index in range(1 + len(state)))
            outputs.append(output)
        lasts.append(state)
        return call(torch.cat, outputs[::-1] if is_reversed else outputs)

    sequence = call(torch.transpose, sequence, 0, 1) if is_turned else sequence
    for layer in range(0, layers, depth):
        if layer and train and dropout:
            sequence = call(F.dropout, sequence, dropout)
        parts = call(pieces_of, sequence, count)
        pieces = [item(parts, index) for index in range(count)]
        outputs = [run(pieces, layer * ways + way, bool(way)) for way in range(ways)]
        sequence = call(torch.cat, outputs, 2) if is_both_ways else outputs[0]
    sequence = call(torch.transpose, sequence, 0, 1) if is_turned else sequence
    last = [call(torch.cat, list(parts)) for parts in zip(*lasts, strict=True)]
    retarget(node, together, sequence, *last)
    node.meta[COMMENT] = f"{kind} has run in {count} pieces along time"


def pieces_of(sequence: Tensor, count: int) -> tuple[Tensor, ...]:
    """Always `count` pieces, so some are empty if the sequence is short."""
    cuts = [len(sequence) * index // count for index in range(count + 1)]
    return sequence.split([cuts[index + 1] - cuts[index] for index in range(count)])


def recur(
    kind: str,
    piece: Tensor,
    state: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    train: bool,
    is_reversed: bool,
) -> tuple[Tensor, ...]:
    """The output and the new state of the op `torch.<kind>`, in one direction."""
    if not len(piece):
        return state[0].new_empty(0, *state[0].shape[1:]), *(part.clone() for part in state)
    given = piece.flip(0) if is_reversed else piece, state if kind == "lstm" else state[0]
    run, layers = getattr(torch, kind), len(state[0])
    output, *state = run(*given, weights, has_biases, layers, 0.0, train, False, False)
    return output.flip(0) if is_reversed else output, *state


def together(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors
