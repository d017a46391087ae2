"""The parts of a recurrent layer that runs a piece of its sequence at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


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
    layers = len(state[0])
    output, *state = getattr(torch, kind)(
        *given, weights, has_biases, layers, 0.0, train, False, False
    )
    return output.flip(0) if is_reversed else output, *state


def together(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors
