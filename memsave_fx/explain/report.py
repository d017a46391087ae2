"""The report that `explain` returns."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from tabulate import tabulate
from torch import fx

from memsave_fx.devices.absent import planned_gpu
from memsave_fx.explain.fit import Fit
from memsave_fx.explain.plot import Curve, check_path, draw
from memsave_fx.ir.device import Device
from memsave_fx.ir.trace import Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.runtime.module import readable
from memsave_fx.trace.probe import measure_workspaces

_ESTIMATE = (
    "This is an estimate for the {}: the plan goes by its speeds, but kernels and their workspace "
    "are those of the device that the tensors are on."
)
_ROWS, _FEWEST_EQUAL = 15, 4
_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")  # of a layer, in a path
_NO_DATA = ("code", "curves", "shown")


@dataclass(frozen=True)
class KeptStorage:
    """A storage that eager keeps from the forward pass, and what becomes of it."""

    bytes: int
    shape: tuple[int, ...]
    dtype: str
    module: str  # a path from `named_modules()`
    source: str  # "file:line", or empty
    op: str
    action: str  # "dropped", "compressed", "recomputed", "tiled" or "kept"
    reason: str


@dataclass(frozen=True)
class Report:
    """Peaks are predictions, in bytes above what is held before the step."""

    eager_peak: int
    peak: int
    no_grad_peak: int
    storages: tuple[KeptStorage, ...]  # the largest first
    notes: tuple[str, ...]
    stopped: str | None  # if set, the figures cover only the step up to there
    budget: int | None
    code: str  # of the rewritten graphs
    curves: tuple[Curve, Curve]
    measured_peak: int | None = None  # of the real step, in the report of a `step`
    fit: Fit | None = None  # of the whole run, if that was asked about
    shown: str = ""  # the part of the model that `curves` are of, if not all of it

    def to_dict(self) -> dict[str, Any]:
        """The whole report but for `code`, in the types of JSON."""
        storages = [{**asdict(row), "shape": list(row.shape)} for row in self.storages]
        public = {name: value for name, value in vars(self).items() if name not in _NO_DATA}
        return {
            **public,
            "storages": storages,
            "notes": list(self.notes),
            "fit": self.fit and self.fit.to_dict(),
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draws memory over the step, saves it to `path` if given, and returns the figure."""
        check_path(path)
        figure = draw(*self.curves, self.budget, self.shown)
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure

    def __str__(self) -> str:
        stopped = self.stopped and f"{self.stopped} The figures cover the step up to there."
        figures = str(self.fit) if self.fit else self._peaks()
        parts = (stopped, figures, self._table(), "\n".join(self.notes))
        return "\n\n".join(filter(None, parts))

    __repr__ = __str__

    def _peaks(self) -> str:
        peaks = {"eager": self.eager_peak, "memsave": self.peak, "no_grad": self.no_grad_peak}
        if self.measured_peak is not None:
            peaks["(measured)"] = self.measured_peak
        if self.budget is not None:
            peaks["(budget)"] = self.budget
        rows = [
            (name, format_bytes(peak), f"{peak / (self.eager_peak or 1):.0%}")
            for name, peak in peaks.items()
        ]
        # Two rehearsals may stop at different places, so their shares would mean nothing.
        columns = 2 if self.stopped else 3
        headers = ("predicted peak", "bytes", "of eager")[:columns]
        aligned = ("left", "right", "right")[:columns]
        return tabulate([row[:columns] for row in rows], headers, colalign=aligned)

    def _table(self) -> str:
        if not self.storages:
            return "Nothing is kept for the backward pass."
        shown = _grouped(self.storages)[:_ROWS]
        rows = [
            (
                f"{count} x " * (count > 1) + format_bytes(row.bytes),
                row.module or "(model)",
                os.path.basename(row.source),
                row.op,
                row.action,
                row.reason,
            )
            for row, count in shown
        ]
        headers = ("eager keeps", "module", "line", "made by", "action", "why")
        table = tabulate(rows, headers, disable_numparse=True, colalign=("right",))
        totals: dict[str, int] = {}
        for row in self.storages:
            totals[row.action] = totals.get(row.action, 0) + row.bytes
        listed = sum(count for _, count in shown)
        sums = ", ".join(f"{format_bytes(size)} {action}" for action, size in totals.items())
        return f"{table}\nThe largest {listed} of {len(self.storages)} storages. In all: {sums}."


def _grouped(rows: tuple[KeptStorage, ...]) -> list[tuple[KeptStorage, int]]:
    """Equal layers are one row, with their number."""

    def general(row: KeptStorage) -> KeptStorage:
        return replace(row, module=_INDEX.sub("*", row.module), reason="")

    counts = Counter(map(general, rows))
    found: dict[Any, tuple[KeptStorage, int]] = {}
    for index, row in enumerate(rows):
        if (count := counts[kind := general(row)]) >= _FEWEST_EQUAL and "*" in kind.module:
            found.setdefault(kind, (replace(kind, reason=_INDEX.sub("*", row.reason)), count))
        else:
            found[index] = row, 1
    return sorted(found.values(), key=lambda pair: -pair[0].bytes * pair[1])


def make_report(
    traces: tuple[Trace, Trace, Trace],
    rows: Iterable[KeptStorage],
    notes: Iterable[str],
    budget: int | None,
    modules: Iterable[fx.GraphModule],
    device: Device,
) -> Report:
    """`traces` are of the step in eager, with memsave, and under `no_grad`."""
    eager, final, floor = measure_workspaces(traces, limit=0)
    return Report(
        eager.peak,
        final.peak,
        floor.peak,
        tuple(sorted(rows, key=lambda row: -row.bytes)),
        (*notes, *eager.notes, *([_ESTIMATE.format(device.name)] if planned_gpu.get() else [])),
        eager.stopped or final.stopped,
        budget,
        "\n\n".join(map(readable, modules)),
        (Curve.of(eager, device), Curve.of(final, device)),
    )
