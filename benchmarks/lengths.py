"""A short fine-tuning run as it really goes: every batch has another length, and the clock starts
before the first.

    python -m benchmarks.lengths  # the targets
    python -m benchmarks.lengths memsave budget:0.3  # these methods of `measure`

Time is the whole run's, tracing and planning included. Peak is the highest of any step. Both are
ratios to eager's. A budget is in bytes, as that share of eager's peak on the longest batch.
"""

from __future__ import annotations

import random
import sys
import time
import warnings
from functools import partial
from typing import Any

import torch

from benchmarks.measure import clear, prepare, step
from benchmarks.workloads import Workload, language_model
from memsave_fx.meter import peak_bytes

LENGTHS = [*random.Random(0).sample(range(48, 512), 39), 512]
TARGETS = {"memsave": (0.50, 1.12), "budget:0.3": (0.30, 1.35)}  # peak, time


def batch(model: Workload, length: int) -> Workload:
    seeded = torch.Generator().manual_seed(length)
    tokens = torch.randint(32000, (4, length), generator=seeded)
    mask = torch.arange(length) < torch.tensor([[length], [length - 5], [length // 2], [9]])
    given = {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return Workload(model.model, (tokens,), lambda run: run(tokens, **given).loss, model.blocks)


def train(method: str, eager_peak: int) -> tuple[int, float, torch.Tensor]:
    torch.compiler.reset()
    torch.manual_seed(0)
    model, losses = language_model("llama", lora=True), []
    start = time.perf_counter()
    run = model.model if method == "eager" else prepare(method, model, eager_peak)
    for length in LENGTHS:  # the gradients add up, so the last ones check every step
        losses.append(step(batch(model, length), run))
    seconds = time.perf_counter() - start
    results = torch.cat([torch.stack(losses) / 1e3, *(p.grad.flatten() for p in model.leaves())])
    clear(model)
    peak = max(peak_bytes(partial(step, batch(model, n), run)) for n in sorted(LENGTHS)[3::4])
    return peak, seconds, results


def compare(methods: list[str]) -> dict[str, dict[str, Any]]:
    most, seconds, expected = train("eager", 0)
    print(f"eager: {most >> 20} MiB, {seconds:.0f} s", flush=True)
    rows = {}
    for method in methods:
        peak, took, found = train(method, most)
        error = float((found - expected).norm() / expected.norm())
        row = {"peak": peak / most, "time": took / seconds, "error": error}
        rows[method] = {name: float(f"{value:.3g}") for name, value in row.items()}
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = compare(sys.argv[1:] or [*TARGETS])
    print(rows)
    met = (
        row["peak"] <= TARGETS[name][0] and row["time"] <= TARGETS[name][1] and row["error"] <= 1e-4
        for name, row in rows.items()
        if name in TARGETS
    )
    raise SystemExit(not all(met))
