"""Sharing one budget among the graphs of a step, by choosing one of the plans of each.

A path is a row of stages. Each stage is some uncaptured code and then a graph. Forward runs them in
order and backward in reverse, so while a stage runs, in either direction, the step holds:

    what the earlier graphs keep + what lies between the graphs + what its own graph takes

The plans decide the first and the last. The middle one comes from the record of a real step.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from memsave_fx.ir.plan import Footprint

_MOST_STATES = 256


class Between(NamedTuple):
    """The bytes that lay between the graphs, during one stage and in one direction."""

    in_code: int = 0  # at most, while its uncaptured code ran
    at_graph: int = 0  # as its graph began
    strided: int = 0  # of the gradients that its graph was given, those that it may have to copy

    def merged(self, other: Between) -> Between:
        return Between._make(map(max, self, other))


class Stage(NamedTuple):
    choices: Sequence[Footprint]
    forward: Between
    backward: Between
    may_branch: bool = True  # whether another step could go on otherwise from here

    def peak(self, choice: Footprint, headroom: int = 0) -> int:
        """Above what the earlier graphs keep. `headroom` is left free where it may branch."""
        # The record has the gradients of the outputs, so those in the plan stand only for copies.
        counted_twice = min(choice.output_grads - self.backward.strided, self.backward.at_graph)
        backward = choice.backward - max(0, counted_twice)
        return max(
            self.forward.in_code,
            self.forward.at_graph + max(choice.forward, headroom if self.may_branch else 0),
            self.backward.at_graph + backward - choice.saved_outputs,
            self.backward.in_code,
        )


class _State(NamedTuple):
    """Some choices for the first stages."""

    kept: int
    time: int
    earlier: int  # among the states of the stage before
    choice: int


def quickest(
    stages: Sequence[Stage], limit: int, headroom: int, fixed: Mapping[int, int]
) -> list[int] | None:
    """A choice for each stage, or None if none fit. The stages in `fixed` are settled already."""
    rows = [[_State(0, 0, 0, 0)]]
    for index, stage in enumerate(stages):
        allowed = [
            (number, choice, limit - stage.peak(choice, headroom))
            for number, choice in enumerate(stage.choices)
            if fixed.get(index, number) == number
        ]
        grown = sorted(
            _State(state.kept + choice.kept_inside, state.time + choice.time, earlier, number)
            for earlier, state in enumerate(rows[-1])
            for number, choice, room in allowed
            if state.kept <= room
        )
        if not grown:
            return None
        best = grown[:1]  # to keep more is worth it only if it takes less time
        best += (state for state in grown if state.time < best[-1].time)
        rows.append([*best[: -1 : 1 + len(best) // _MOST_STATES], best[-1]])
    choices = []
    position = -1
    for row in reversed(rows[1:]):
        choices.append(row[position].choice)
        position = row[position].earlier
    return choices[::-1]


def peak_of(stages: Sequence[Stage], choices: Sequence[int]) -> int:
    kept = peak = 0
    for stage, number in zip(stages, choices, strict=True):
        peak = max(peak, kept + stage.peak(stage.choices[number]))
        kept += stage.choices[number].kept_inside
    return peak


def least_peak(stages: Sequence[Stage]) -> int:
    """The lowest limit at which `quickest` finds choices, without headroom."""

    def fits(limit: int) -> bool:
        kept = 0
        for stage in stages:
            fitting = [c.kept_inside for c in stage.choices if kept + stage.peak(c) <= limit]
            if not fitting:
                return False
            kept += min(fitting)
        return True

    return bisect_left(range(peak_of(stages, [0] * len(stages))), True, key=fits)
