"""Writing a recurrent layer out in pieces along time, each of which a plan can replay alone."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from memsave_fx.ir.graph import COMMENT
from memsave_fx.ir.plan import Candidate
from memsave_fx.ops.recurrent import pieces_of, recur, together


def call_beside(beside: fx.Node, target: Any, *args: object, name: str = "") -> fx.Node:
    """With a `name`, the new node is called the same whichever other nodes are edited."""
    unique = f"{beside.name}_{name}" if name else None
    node = beside.graph.create_node("call_function", target, args, name=unique)  # type: ignore[arg-type]
    node.meta = dict(beside.meta)
    return node


def split_recurrent(node: fx.Node, candidate: Candidate) -> None:
    args: Any = node.args
    sequence, first, weights, has_biases, layers, dropout, train, is_both_ways, is_turned = args
    (count, depth), kind = candidate.numbers, node.target.__name__  # type: ignore[union-attr]
    call, ways = partial(call_beside, node), 1 + is_both_ways
    item, first = partial(call, operator.getitem), first if kind == "lstm" else [first]
    each, lasts = len(weights) // (layers * ways), []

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
    node.target, node.args = together, (sequence, *last)
    node.meta[COMMENT] = f"{kind} has run in {count} pieces along time"
