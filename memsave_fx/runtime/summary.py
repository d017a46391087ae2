"""The one line that tells a user at a terminal what memsave has done to their step."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field

from memsave_fx.ir.calls import describe
from memsave_fx.ir.graph import Graph
from memsave_fx.ir.plan import Leftover, Plan
from memsave_fx.ir.units import format_bytes

_STEPS = 3  # by then a path is known, and its plans are made
_OFF = ("", "0", "false", "no", "off")


@dataclass
class Summary:
    """Of the latest step whose peaks were estimated."""

    peak: int = 0
    eager: int = 0
    _steps: int = 0
    _largest: dict[int, Leftover] = field(default_factory=dict)  # by graph, under its latest plan

    _most_told = 0  # in the process, so that equal blocks that were compiled apart get one line

    def note_peaks(self, peak: int, eager: int) -> None:
        self.peak = peak
        self.eager = max(peak, eager)

    def note_plan(self, graph: Graph, plan: Plan) -> None:
        if self._steps > _STEPS or not (left := plan.largest) or not _is_wanted():
            return
        # A stored plan may have the lines of an older version of the code.
        subjects = (describe(node) for node in graph.body.nodes if node.name == left.node)
        self._largest[id(graph)] = left._replace(subject=next(subjects, left.subject))

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == _STEPS + 1 and self.eager > Summary._most_told and _is_wanted():
            Summary._most_told = self.eager
            print(self, file=sys.stderr)

    def __str__(self) -> str:
        peak, eager = format_bytes(self.peak), format_bytes(self.eager)
        line = f"memsave: a step takes about {peak}, where eager takes about {eager}."
        if left := max(self._largest.values(), default=None):
            size = format_bytes(left.nbytes)
            line += f" The largest tensor left is {size}, from {left.subject}: {left.remedy}."
        return f"{line} (MEMSAVE_QUIET=1 hides this line.)"


def _is_wanted() -> bool:
    is_quiet = os.environ.get("MEMSAVE_QUIET", "").strip().lower() not in _OFF
    is_first_rank = os.environ.get("RANK", "0") == "0"
    return is_first_rank and not is_quiet and bool(sys.stderr) and sys.stderr.isatty()
