"""The results of `compare` as a Markdown table, and as time against memory."""

from __future__ import annotations

from typing import Any

from tabulate import tabulate

from benchmarks.catalog import WORKLOADS
from benchmarks.measure import Row

# The methods of each series, by the part of their name before any colon; and its style.
CURVES = {
    "memsave: default, then budgets": (("memsave", "rewrite", "budget"), "tab:blue"),
    "memsave with Inductor": (("memsave-inductor", "inductor-budget"), "tab:cyan"),
    "memsave_fx.step": (("step",), "tab:red"),
    "memsave_fx.step with Inductor": (("step-inductor",), "salmon"),
}
POINTS = {
    "checkpoint": ("checkpoints by hand", "s", "tab:orange"),
    "selective": ("selective checkpoints", "D", "tab:olive"),
    "hf-checkpoint": ("Transformers' checkpoints", "s", "tab:brown"),
    "linear-ce": ("F.linear_cross_entropy", "P", "tab:pink"),
    "hf-checkpoint+linear-ce": ("F.linear_cross_entropy, with checkpoints", "X", "tab:pink"),
    "liger": ("Liger", "P", "tab:gray"),
    "hf-checkpoint+liger": ("Liger, with checkpoints", "X", "tab:gray"),
    "chunks": ("the loss in chunks, by hand", "h", "tab:orange"),
    "chunker": ("Inductor's auto-chunker", ">", "tab:green"),
    "inductor": ("Inductor", "^", "tab:green"),
    "inductor:0.2": ("Inductor, activation_memory_budget=0.2", "v", "tab:purple"),
}
WRONG = 0.1  # an error that no rounding explains
_FEWEST_POINTS = 4  # of ours, for a workload to be drawn
_NEAR = 1.02  # peaks within this factor count as equal


def by_workload(rows: list[Row]) -> dict[str, dict[str, Row]]:
    found = {name: {r["method"]: r for r in rows if r["workload"] == name} for name in WORKLOADS}
    return {name: methods for name, methods in found.items() if methods}


def table(rows: list[Row]) -> str:
    lines = []
    for workload, methods in by_workload(rows).items():
        eager = methods["eager"]
        lines.append([f"**{workload}**", "eager", f"{eager['peak_mib']} MiB", "1", None, None])
        for row in sorted(methods.values(), key=_order):
            if "peak" in row:
                lines.append(["", row["method"], *_figures(row)])
    headers = "workload", "method", "peak", "time", "first step (s)", "error"
    return tabulate(lines, headers, "github", disable_numparse=True)


def _is_ours(row: Row) -> bool:
    return any(word in row["method"] for word in ("memsave", "rewrite", "budget", "step"))


def _order(row: Row) -> tuple[bool, bool, float]:
    """The noise, the peers, then ours; each from the highest peak down."""
    return row["method"] != "noise", _is_ours(row), -row.get("peak", 0)


def _figures(row: Row) -> list[str | None]:
    error = f"{row['error']:.0e}" if row["error"] else "0"
    if row["method"] == "noise":
        return [None, None, None, error]
    time = row["time"] and f"{row['time']:.2f}"
    return [f"{row['peak']:.2f}", time, f"{row['first_step_s']:.0f}", error]


def losses(rows: list[Row]) -> str:
    """Each peer with right results that none of our points matches in both memory and time."""
    lines = []
    for workload, methods in by_workload([row for row in rows if row.get("time")]).items():
        ours = [row for row in methods.values() if _is_ours(row)]
        for peer in (row for method, row in methods.items() if method in POINTS):
            as_lean = [row for row in ours if row["peak"] <= _NEAR * peer["peak"]]
            best = min(as_lean, key=lambda row: row["time"], default=None)
            if ours and peer["error"] < WRONG and (best is None or best["time"] > peer["time"]):
                best = best or min(ours, key=lambda row: row["peak"])
                pairs = (f"{row['peak']:.2f} / {row['time']:.2f}" for row in (peer, best))
                lines.append([workload, peer["method"], next(pairs), best["method"], next(pairs)])
    headers = "workload", "peer", "peak / time", "our nearest", "peak / time"
    return tabulate(lines, headers, "github")


def draw(rows: list[Row]) -> Any:
    from matplotlib.figure import Figure

    timed = by_workload([row for row in rows if row.get("time")])
    workloads = {
        name: methods
        for name, methods in timed.items()
        if sum(map(_is_ours, methods.values())) >= _FEWEST_POINTS
    }
    columns = min(4, len(workloads)) or 1
    lines = -(-len(workloads) // columns) or 1
    figure = Figure(figsize=(max(8, 3 * columns), 2.4 * lines + 1), layout="constrained")
    legend = {}
    for index, (workload, methods) in enumerate(workloads.items(), 1):
        axes = figure.add_subplot(lines, columns, index, title=workload)
        _draw_workload(axes, methods)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    figure.supxlabel(
        "peak memory (eager = 1). A hollow mark has other gradients or buffers than eager."
    )
    figure.supylabel("step time (eager = 1)")
    figure.legend(
        legend.values(),
        legend,
        loc="outside upper center",
        ncols=3,
        frameon=False,
    )
    return figure


def _draw_workload(axes: Any, methods: dict[str, Row]) -> None:
    axes.plot(1, 1, "*", color="0.2", markersize=10, label="eager")
    for label, (names, colour) in CURVES.items():
        rows = (row for method, row in methods.items() if method.partition(":")[0] in names)
        if points := sorted((row["peak"], row["time"]) for row in rows):
            style = "o-" if len(points) >= _FEWEST_POINTS else "o"
            axes.plot(*zip(*points, strict=True), style, color=colour, markersize=4, label=label)
    for method, (label, marker, colour) in POINTS.items():
        if row := methods.get(method):
            axes.plot([], marker, color=colour, label=label)
            fill = "full" if row["error"] < WRONG else "none"
            axes.plot(row["peak"], row["time"], marker, color=colour, fillstyle=fill)
    axes.set_xlim(0, max(1.1, axes.get_xlim()[1]))
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
