"""How long the first step takes, as a ratio to the first step under Dynamo's do-nothing backend.

    python -m benchmarks.planning
    SCALE=10 python -m benchmarks.planning  # how that grows with the graph

Each run has a process of its own and an empty cache. `again` is a second process with the first
one's cache, under the smallest budget. The tensors are small, so the time is nearly all tracing.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

METHODS = ("default", "min", "again")
SCALE = int(os.environ.get("SCALE", 1))  # times the nodes, or for the dense net their arguments
LIMIT_S = 200 * SCALE


def dense() -> Callable[[], Tensor]:
    layers, x = [nn.Linear(64, 64) for _ in range(round(75 * SCALE**0.5))], torch.randn(128, 64)

    def loss() -> Tensor:
        seen = [x]
        for layer in layers:
            seen.append(layer(torch.stack(seen).mean(0)).tanh())
        return seen[-1].square().mean()

    return loss


def loop() -> Callable[[], Tensor]:
    layer, start = nn.Linear(64, 64), torch.randn(128, 64)

    def loss() -> Tensor:
        x = start
        for _ in range(1000 * SCALE):
            x = x + 0.1 * layer(x).tanh()
        return x.square().mean()

    return loss


def llama() -> Callable[[], Tensor]:
    import transformers as hf

    config = hf.LlamaConfig(
        hidden_size=64, intermediate_size=176, num_hidden_layers=32 * SCALE,
        num_attention_heads=4, vocab_size=2000, use_cache=False,
    )  # fmt: skip
    model, tokens = hf.LlamaForCausalLM(config), torch.randint(2000, (2, 128))
    return lambda: model(input_ids=tokens, labels=tokens).loss


MODELS = {make.__name__: make for make in (dense, loop, llama)}


def child(name: str, method: str) -> None:
    import torch._dynamo  # which is not part of the first step

    loss, start = MODELS[name](), time.process_time()
    options = None if method in ("dynamo", "default") else {"budget": "min"}
    backend = "eager" if method == "dynamo" else "memsave"
    torch.compile(loss, backend=backend, options=options)().backward()
    print(time.process_time() - start)


def seconds(name: str, method: str, cache: str) -> float:
    command = [sys.executable, "-m", "benchmarks.planning", name, method]
    env = os.environ | {"MEMSAVE_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"}
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, env=env, check=True, timeout=LIMIT_S)
    except subprocess.TimeoutExpired:
        return float("inf")
    return float(done.stdout.splitlines()[-1])


def show(name: str) -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        base, caches = seconds(name, "dynamo", first), (first, second, second)
        row = {
            m: round(seconds(name, m, c) / base, 2) for m, c in zip(METHODS, caches, strict=True)
        }
    print(f"{name}: Dynamo {base:.1f} s, {row}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        child(*sys.argv[1:])
    else:
        for name in MODELS:
            show(name)
