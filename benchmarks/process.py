"""What the operating system sees: the resident memory of a whole training run, with its optimizer.

    python -m benchmarks.process  # the targets
    python -m benchmarks.process llama-adamw by-hand 0.7  # a number is memsave's `memory`
    python -m benchmarks.process llama-adamw 0.35+disk  # the same, and it may offload to a folder

Each method runs in a process of its own: it builds the model and trains for four steps, the first
one's planning included. Peak is the most resident memory above what the imports took. Time is the
median of the later steps. Both are ratios to eager's. Error compares what training changed in the
weights. `hooks` updates each weight during backward. `by-hand` is what an expert would write: that,
checkpoints, and a malloc that returns large blocks at once.
"""

from __future__ import annotations

import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.peers import by_hand
from benchmarks.workloads import Workload, nngp, own_loss, vision

M_MMAP_THRESHOLD = -3


def llama() -> Workload:
    """100 million weights and a short batch: weights, gradients and AdamW's state are the peak."""
    import transformers as hf

    config = hf.LlamaConfig(
        hidden_size=768, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=12,
        vocab_size=10000, use_cache=False,
    )  # fmt: skip
    model, tokens = hf.LlamaForCausalLM(config), torch.randint(10000, (2, 256))
    return own_loss(model, (type(model.model.layers[0]),), tokens)


SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
RUNS: dict[str, tuple[Callable[[], Workload], Callable[..., torch.optim.Optimizer]]] = {
    "resnet50-sgd": (lambda: vision("resnet50", 32, "all"), SGD),
    "llama-adamw": (llama, partial(torch.optim.AdamW, lr=1e-4, eps=1e-5)),
    "nngp-sgd": (lambda: nngp(150), partial(torch.optim.SGD, lr=1e-6)),
}
TARGETS = [  # run, method (which states the peak), time
    ("resnet50-sgd", "0.30", 1.45),
    ("llama-adamw", "0.70", 1.30),
    ("llama-adamw", "0.38+disk", 1.90),
    ("nngp-sgd", "0.07", 0.80),
]


def status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def share(method: str) -> float:
    return 0 if method in ("by-hand", "hooks") else float(method.removesuffix("+disk"))


def trainer(method: str, load: Workload, make: Any, **limits: Any) -> Callable[[], object]:
    if method == "by-hand":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)
        by_hand(load)
    if method in ("by-hand", "hooks"):
        run, own = load.model, {p: make([p]) for p in load.model.parameters()}

        def update(weight: torch.Tensor) -> None:
            own[weight].step()
            own[weight].zero_grad()

        for weight in own:
            weight.register_post_accumulate_grad_hook(update)
        return lambda: load.loss(run).backward()
    optimizer = make(load.model.parameters())
    if method == "eager":
        return lambda: (load.loss(load.model).backward(), optimizer.step(), optimizer.zero_grad())
    import memsave_fx

    return memsave_fx.step(lambda: load.loss(load.model), optimizer=optimizer, **limits)


def child(name: str, method: str, allowed: str, folder: str) -> None:
    import torch._dynamo
    import torchvision  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    base, (build, make), seconds = status("VmRSS"), RUNS[name], []
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    torch.manual_seed(0)
    load = build()
    offload = folder if method.endswith("+disk") else False
    train = trainer(method, load, make, memory=base + int(allowed), offload=offload)
    for _ in range(4):
        start = time.perf_counter()
        train()
        seconds.append(time.perf_counter() - start)
    peak = status("VmHWM") - base
    torch.manual_seed(0)
    pairs = zip(load.model.parameters(), build().model.parameters(), strict=True)
    torch.save(torch.cat([(a - b).detach().flatten() for a, b in pairs]), Path(folder, method))
    print(json.dumps([peak, statistics.median(seconds[1:])]))


def compare(name: str, methods: list[str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:

        def run(method: str, allowed: float = 0) -> tuple[int, float, torch.Tensor]:
            command = [
                sys.executable,
                "-m",
                __spec__.name,
                "--child",
                name,
                method,
                str(int(allowed)),
                folder,
            ]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"{name} {method}: {done.stderr.strip().splitlines()[-1:]}")
            return *json.loads(done.stdout.splitlines()[-1]), torch.load(Path(folder, method))

        most, seconds, expected = run("eager")
        rows: list[dict[str, Any]] = [{"run": name, "method": "eager", "peak_mib": most >> 20}]
        for method in methods:
            peak, took, found = run(method, share(method) * most)
            error = float((found - expected).norm() / expected.norm())
            row = {"peak": peak / most, "time": took / seconds, "error": error}
            rows.append({"method": method} | {k: float(f"{v:.3g}") for k, v in row.items()})
        return rows


def misses(name: str, method: str, most_time: float) -> list[str]:
    try:
        row = compare(name, [method])[1]
    except RuntimeError as error:
        return [str(error)[:150]]
    print(name, row, flush=True)
    limits = {"peak": share(method), "time": most_time, "error": 1e-2}
    return [f"{name} {k} {row[k]} > {limit}" for k, limit in limits.items() if not row[k] <= limit]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:])
    elif sys.argv[1:]:
        print(*compare(sys.argv[1], sys.argv[2:]), sep="\n")
    else:
        missed = [", ".join(found) for target in TARGETS if (found := misses(*target))]
        print("; ".join([f"{len(TARGETS) - len(missed)}/{len(TARGETS)} targets met", *missed]))
        raise SystemExit(bool(missed))
