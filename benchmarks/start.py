"""The process time from a Trainer's `train()` to its first update, beside Dynamo's own start.

    python -m benchmarks.start

Each run has a process of its own. Dynamo's has its do-nothing backend round `compute_loss`.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import torch
import transformers
from tabulate import tabulate

import memsave_fx
from benchmarks.tuning import causal, lora

LIMITS = {"no limit": {}, "budget": {"budget": "32MiB"}, "memory": {"memory": "auto"}}


def train(method: str, folder: str) -> None:
    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            print(f"\n{time.process_time() - start}", flush=True)
            os._exit(0)

    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_checkpointing=True, use_cpu=True
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16000, (2, 256))]
    trainer = transformers.Trainer(lora(causal()[0]), arguments, None, data, callbacks=[Clock()])
    if method == "dynamo":
        trainer.compute_loss = torch.compile(trainer.compute_loss, backend="eager")
    else:
        memsave_fx.attach(trainer, **LIMITS[method])
    start = time.process_time()
    trainer.train()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:

        def seconds(method: str) -> float:
            command = [sys.executable, "-m", __spec__.name, method, folder]
            settings = os.environ | {"MEMSAVE_CACHE_DIR": folder, "OMP_NUM_THREADS": "1"}
            done = subprocess.run(command, capture_output=True, check=True, env=settings)
            return float(done.stdout.splitlines()[-1])

        dynamo = seconds("dynamo")
        rows = [[name, seconds(name) / dynamo, seconds(name) / dynamo] for name in LIMITS]
    headers = f"of Dynamo's {dynamo:.1f} s", "first run", "second run"
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
