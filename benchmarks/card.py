"""A 1B Llama with AdamW under `memory`: what a GPU has reserved at most, and the step's time.

    python -m benchmarks.card [--device cpu]

On a CPU the model shrinks, and only the code is tried.
"""

from __future__ import annotations

import argparse
import gc
import json
import tempfile
from functools import partial
from typing import Any

import torch

import memsave_fx
from benchmarks.catalog import build
from benchmarks.measure import seconds


def run(device: str, **options: Any) -> dict[str, Any]:
    """Eager, if there are no options."""
    load = build("llama-1b", device)
    optimizer, loss = torch.optim.AdamW(load.model.parameters()), partial(load.loss, load.model)

    def eager() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    train = memsave_fx.step(lambda: loss(), optimizer=optimizer, **options) if options else eager
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    times = [round(seconds(train, load.device), 3) for _ in range(4)]
    reserved = torch.cuda.max_memory_reserved() if device == "cuda" else 0
    return options | {"reserved_mib": reserved >> 20, "first_s": times[0], "step_s": min(times[1:])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as folder:
        place = "cpu" if device == "cuda" else folder
        for options in {}, {"memory": "12GiB"}, {"memory": "8GiB", "offload": place}:
            print(json.dumps(run(device, **options)), flush=True)
