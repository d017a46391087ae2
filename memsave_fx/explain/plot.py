"""Memory over one step, as a figure."""

from __future__ import annotations

import os
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from memsave_fx.errors import MemsaveError, OptionError
from memsave_fx.ir.device import Device
from memsave_fx.ir.trace import FOREVER, Trace, totals
from memsave_fx.ir.units import format_bytes

_MAPPED = 2**25  # bytes. Glibc maps a larger block by itself, and unmaps it when it is freed.


class Curve(NamedTuple):
    times: list[int]  # in nanoseconds
    levels: list[int]
    forward: int  # the time of the forward pass
    kept: int  # when that is over
    gradients: int
    activations: int  # the peak without them
    heap_share: float  # the peak of the storages under `_MAPPED`, as a share of that of all

    @classmethod
    def of(cls, trace: Trace, device: Device) -> Curve:
        times = [0, *accumulate(map(device.time, trace.kernels))]
        levels = [0, *trace.timeline]
        turn = min(trace.forward_end, trace.now)
        own = [s for s in trace.storages if not s.is_external]
        lasting = (s for s in own if turn < s.born and s.freed == FOREVER)
        gradients = totals(((s.born + 1, FOREVER, s.nbytes) for s in lasting), len(levels))
        kept = sum(s.nbytes for s in own if s.born <= turn < s.freed)
        activations = max(map(int.__sub__, levels, gradients))
        small = ((s.born, s.freed, s.nbytes) for s in own if s.nbytes < _MAPPED)
        share = max(totals(small, len(levels))) / max(*levels, 1)
        return cls(times, levels, times[turn + 1], kept, gradients[-1], activations, share)


def check_path(path: str | os.PathLike[str] | None) -> None:
    """Raises unless a figure can be drawn, and saved at `path`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise MemsaveError("A plot needs matplotlib: pip install matplotlib") from None
    if not isinstance(path, str | os.PathLike):
        return
    folder, suffix = Path(path).parent, Path(path).suffix[1:].lower() or "png"
    if not folder.is_dir():
        raise OptionError(f"Cannot save the plot, as there is no folder {folder}.")
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise OptionError(f"Cannot save a plot as .{suffix}. Use .png, .svg or .pdf.")


def draw(eager: Curve, rewritten: Curve, budget: int | None, title: str) -> Any:
    from matplotlib.figure import Figure

    top = max(*eager.levels, *rewritten.levels, budget or 0)
    power = min(4, max(0, (top.bit_length() - 2) // 10))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve, colour in (("eager", eager, "0.55"), ("memsave", rewritten, "tab:blue")):
        times = [time / (eager.times[-1] or 1) for time in curve.times]
        levels = [level / 1024**power for level in curve.levels]
        label = f"{name}: peak {format_bytes(max(curve.levels))}"
        axes.step(times, levels, color=colour, linewidth=1, label=label)
        axes.fill_between(times, levels, step="pre", color=colour, alpha=0.15)
    if budget is not None:
        label = f"budget: {format_bytes(budget)}"
        axes.axhline(budget / 1024**power, color="tab:red", linestyle="--", label=label)
    axes.set_title(title)
    axes.set_xlabel("estimated time (eager's step = 1)")
    axes.set_ylabel(f"predicted memory ({('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]})")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend(loc="upper right")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
