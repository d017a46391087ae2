"""What one step takes, in eager and with memsave, for any room that it is given."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from memsave_fx.errors import BudgetError
from memsave_fx.explain.depth import SHOWN, Stack
from memsave_fx.explain.plot import Curve
from memsave_fx.explain.report import Report
from memsave_fx.ir.budget import Budget

Explain = Callable[[Budget | None], Report]
_SHORTENED = "The figures are worked out from the first {} of {} equal layers."
_CHEAP_REPLAYS = 0.05  # of a layer's time
_COMPRESSED = 1 / 8  # of a storage, at most, that a mask keeps


class Cost(NamedTuple):
    peak: int  # with the gradients that are there at the time
    activations: int  # the peak if each gradient goes as it is made
    time: float
    heap_share: float  # of the peak, in blocks that a CPU's allocator does not map by themselves


class Planned:
    """From plans for the whole model."""

    def __init__(self, explain: Explain) -> None:
        self._explain = explain
        self.report = explain(None)
        self.eager, self.default = map(_cost, self.report.curves)

    @cached_property
    def leanest(self) -> Cost:
        return _cost(self._explain(Budget()).curves[1])

    def within(self, activations: int, peak: int) -> Cost:
        """The quickest within both, or else the leanest."""
        if self.default.activations <= activations and self.default.peak <= peak:
            return self.default
        spare = self.leanest.peak - self.leanest.activations
        with contextlib.suppress(BudgetError):
            found = _cost(self._explain(Budget(max(1, min(peak, activations + spare)))).curves[1])
            return found._replace(activations=min(found.activations, activations))
        return self.leanest


class Extrapolated:
    """From a plan for the first layers. Each later one keeps what those do, or only its input."""

    def __init__(
        self, explain: Explain, rehearse: Callable[[], Curve], stack: Stack, offloads: bool
    ) -> None:
        """`rehearse` gives eager's curve, for the model as it is then.

        If it `offloads`, a later layer need not even keep its input.
        """
        passed: list[int] = []
        with stack.cut_to(SHOWN - 1), stack.noting_input(passed):
            fewer = rehearse()
        with stack.cut_to(SHOWN):
            more, report = rehearse(), explain(None)
        later, ours = stack.count - SHOWN, report.curves[1]
        kept, gradients = more.kept - fewer.kept, more.gradients - fewer.gradients
        time, forward = more.times[-1] - fewer.times[-1], more.forward - fewer.forward
        shares = {"kept": 0.0, "compressed": 1 - _COMPRESSED}
        rows = stack.typical(report.storages)
        spared = sum(row.bytes * shares.get(row.action, 1) for row in rows)
        cheaply, hidden = max(0, int(kept - spared)), max(passed, default=kept)

        def whole(curve: Curve, each: int, time: float) -> Cost:
            peak = max(curve.levels) + later * max(each, gradients)
            activations = curve.activations + later * each
            return Cost(peak, activations, curve.times[-1] + later * time, curve.heap_share)

        self.eager = whole(more, kept, time)
        self.default = whole(ours, cheaply, time * (1 + _CHEAP_REPLAYS) if spared else time)
        self.leanest = whole(ours, 0 if offloads else min(hidden, cheaply), time + forward)
        self.report = replace(
            report,
            eager_peak=self.eager.peak,
            peak=self.default.peak,
            storages=stack.for_all(report.storages),
            notes=(*report.notes, _SHORTENED.format(SHOWN, stack.count)),
            shown=f"With only the first {SHOWN} of its {stack.count} equal layers",
        )

    def within(self, activations: int, peak: int) -> Cost:
        """The cost if just enough of the layers keep only their input."""
        high, low = self.default, self.leanest
        excesses = (high.activations - activations, high.peak - peak)
        ranges = (high.activations - low.activations, high.peak - low.peak)
        share = min(1, max(0, *(a / max(b, 1) for a, b in zip(excesses, ranges, strict=True))))
        most, rest, time = (a + share * (b - a) for a, b in zip(high[:3], low[:3], strict=True))
        return Cost(int(most), int(rest), time, high.heap_share)


def _cost(curve: Curve) -> Cost:
    return Cost(max(curve.levels), curve.activations, curve.times[-1], curve.heap_share)
