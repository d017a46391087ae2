"""Peak memory, step time and gradient error of each method, as ratios to eager PyTorch.

Peak: the most bytes that torch's allocator holds during one forward + backward, above what it
held before, plus any tensors that the method keeps between steps. It includes kernel workspace and
the new gradients, and excludes weights and inputs. Time: the median ratio of steps run in turn with
eager steps. Error: the largest relative difference from eager, from the same seed and state, of the
loss, any gradient, any buffer or the next random draw.

On a CPU, fresh pages cost time, so a method that holds less also faults less: its time ratio is
kinder than its extra arithmetic alone would be.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import memsave_fx
from benchmarks.catalog import build
from benchmarks.peers import PEERS
from benchmarks.workloads import Workload
from memsave_fx.meter import peak_bytes
from memsave_fx.ways.step import Step

Row = dict[str, Any]
Results = list[list[torch.Tensor]]

METHODS = """memsave, rewrite, memsave-inductor: the backend, the explicit API, with Inductor
budget:F, rewrite-budget:F, inductor-budget:F: the same within F x eager's peak, or "min"
step, step:F: memsave_fx.step round the model and its loss; the same within a budget
step-inductor, step-inductor:F: the same two with Inductor
checkpoint, selective: every block, by hand; the same, keeping products and convolutions
hf-checkpoint: Transformers' gradient checkpointing
chunks: the batch or the distances in pieces, by hand
linear-ce, liger, chunker: F.linear_cross_entropy, Liger's chunked losses, Inductor's auto-chunker
A+B: two of the peers in the three lines above, together
inductor, inductor:F, aot:F: PyTorch alone; F is its activation_memory_budget
again: eager once more, which shows how far a GPU differs from itself
noise: eager with every weight moved by one rounding error (not timed)"""


def prepare(method: str, load: Workload, eager_peak: int) -> Callable[..., Any]:
    name, _, fraction = method.partition(":")
    options: dict[str, Any] = {}
    if name.endswith("budget") or (name.startswith("step") and fraction):
        options["budget"] = fraction if fraction == "min" else int(float(fraction) * eager_peak)
    if name in ("memsave-inductor", "inductor-budget", "step-inductor"):
        options["compiler"] = "inductor"
    if name in ("memsave", "budget", "memsave-inductor", "inductor-budget"):
        return torch.compile(load.model, backend="memsave", options=options or None)
    if name in ("rewrite", "rewrite-budget"):
        return memsave_fx.rewrite(load.model, load.inputs, **options)
    if name in ("step", "step-inductor"):
        return memsave_fx.step(lambda: load.loss(load.model), **options)
    if PEERS.keys() >= set(peers := name.split("+")):
        for peer in peers:
            PEERS[peer](load)
        return load.model
    if name == "again":
        return load.model
    if name == "noise":
        with torch.no_grad():
            for weight in load.model.parameters():
                weight.mul_(1 + torch.finfo(weight.dtype).eps * torch.randn_like(weight).sign())
        return load.model
    if name in ("inductor", "aot"):
        torch._functorch.config.activation_memory_budget = float(fraction or 1)
        return torch.compile(load.model, backend="aot_eager" if name == "aot" else name)
    raise SystemExit(f"unknown method {method!r}; known: {METHODS}")


def step(load: Workload, run: Callable[..., Any]) -> torch.Tensor:
    if isinstance(run, Step):
        return run()
    loss = load.loss(run)
    loss.backward()
    return loss.detach()


def timed(load: Workload, run: Callable[..., Any]) -> float:
    clear(load)
    return seconds(partial(step, load, run), load.device)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def clear(load: Workload) -> None:
    for leaf in load.leaves():
        leaf.grad = None


def live_bytes(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    sizes = {}
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # wrappers and sparse tensors own no storage
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
    return sum(size for address, size in sizes.items() if address)


@torch.no_grad()
def roll_batch(load: Workload, shift: int) -> None:
    for tensor in load.inputs:
        tensor.copy_(tensor.roll(shift, 0))


def observe(load: Workload, run: Callable[..., Any]) -> tuple[float, int, Results]:
    """Seconds of a first step on other weights and data; then one step's peak and results."""
    state = copy.deepcopy(load.model.state_dict())
    with torch.no_grad():
        for weight in load.model.parameters():
            weight.mul_(0.9)
    roll_batch(load, 1)
    first = timed(load, run)
    roll_batch(load, -1)
    load.model.load_state_dict(state)
    clear(load)
    torch.manual_seed(1)
    losses = []
    peak = peak_bytes(lambda: losses.append(step(load, run)), load.device)
    grads = [t.grad for t in load.leaves()]
    results = [
        losses,
        [torch.rand(4, device=load.device)],
        [torch.tensor([1.0, *(grad is None for grad in grads)])],
        [torch.zeros_like(t) if t.grad is None else t.grad for t in load.leaves()],
        list(load.model.buffers()),
    ]
    return first, peak, [[t.detach().clone() for t in group] for group in results]


def difference(found: Results, expected: Results) -> float:
    """The worst relative difference of any tensor; one that is nearly zero is judged by its kin."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        sizes = [t.double().norm().item() for t in theirs]
        floor = 1e-3 * max(sizes, default=0) + 1e-30
        for a, b, size in zip(ours, theirs, sizes, strict=True):
            errors.append((a.double() - b.double()).norm().item() / (size + floor))
    return torch.tensor(errors, dtype=torch.double).max().item()  # which keeps a NaN


def compare(
    workload: str, methods: list[str], repeats: int, device: str, predicts: bool = False
) -> Iterator[Row]:
    eager = build(workload, device)
    first, eager_peak, expected = observe(eager, eager.model)
    clear(eager)
    yield {
        "workload": workload,
        "method": "eager",
        "peak_mib": round(eager_peak / 2**20),
        "first_step_s": round(first, 1),
        "step_s": round(timed(eager, eager.model), 3) if repeats else None,
    }
    clear(eager)
    for method in methods:
        torch.compiler.reset()
        torch._functorch.config.activation_memory_budget = 1.0
        load = run = None
        load = build(workload, device)
        before = live_bytes(load.device)
        start = time.perf_counter()
        try:
            run = prepare(method, load, eager_peak)
            setup = time.perf_counter() - start
            first, peak, found = observe(load, run)
        except memsave_fx.BudgetError as refusal:
            least = round(refusal.minimum / eager_peak, 4)
            yield {"workload": workload, "method": method, "minimum": least}
            continue
        error = difference(found, expected)
        del found
        clear(load)
        peak += max(0, live_bytes(load.device) - before)
        pairs = range(0 if method == "noise" else repeats)
        ratios = [timed(load, run) / timed(eager, eager.model) for _ in pairs]
        row = {
            "workload": workload,
            "method": method,
            "peak_mib": round(peak / 2**20),
            "peak": round(peak / eager_peak, 4),
            "time": round(statistics.median(ratios), 2) if ratios else None,
            "error": float(f"{error:.1e}"),
            "first_step_s": round(setup + first, 1),
        }
        if predicts and isinstance(run, Step):
            row["predicted"] = round(run.report.peak / eager_peak, 4)
            row["predicted_eager"] = round(run.report.eager_peak / eager_peak, 4)
        clear(eager)
        yield row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=5, help="timed pairs; 0 skips timing")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
