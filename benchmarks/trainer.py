"""The resident memory of a whole Transformers Trainer run, from before the weights are loaded.

    python -m benchmarks.trainer  # the targets
    python -m benchmarks.trainer lora 0.3  # this share of eager's peak, with a folder to offload to

Eager has gradient checkpointing on, and every other default, clipping and fused AdamW among them.
Figures are as in benchmarks/process.py. The weights are random, and are loaded from a folder.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from benchmarks.process import status
from benchmarks.tuning import lora

SIZES = {"full": (768, 2048, 12), "lora": (1024, 4096, 24)}  # 100 and 420 million weights
TARGETS = [("full", 0.60, 1.50), ("lora", 0.25, 1.40)]  # run, peak, time


def save(name: str, folder: str) -> None:
    width, inner, depth = SIZES[name]
    config = hf.LlamaConfig(
        hidden_size=width, intermediate_size=inner, num_hidden_layers=depth,
        num_attention_heads=width // 64, vocab_size=10000, use_cache=False,
    )  # fmt: skip
    torch.manual_seed(0)
    hf.LlamaForCausalLM(config).save_pretrained(Path(folder, "model"))


def train(name: str, folder: str, allowed: str) -> None:
    import peft  # noqa: F401

    import memsave_fx

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    arguments = hf.TrainingArguments(
        folder, max_steps=5, per_device_train_batch_size=1, gradient_checkpointing=True,
        learning_rate=1e-3, adam_epsilon=1e-5, use_cpu=True, save_strategy="no", report_to="none",
    )  # fmt: skip
    kinds, base, ends = (hf.LlamaForCausalLM, hf.Trainer), status("VmRSS"), []
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    torch.manual_seed(0)
    model = kinds[0].from_pretrained(Path(folder, "model"))
    model = lora(model) if name == "lora" else model
    data = [{"input_ids": row, "labels": row} for row in torch.randint(10000, (5, 256))]
    watched = [weight for weight in model.parameters() if weight.requires_grad][2:-2:5]
    sample = lambda: torch.cat([w.detach().flatten()[:4096] for w in watched])  # noqa: E731
    before, trainer = sample(), kinds[1](model, arguments, train_dataset=data, callbacks=[Clock()])
    if int(allowed):
        memsave_fx.attach(trainer, memory=base + int(allowed), offload=folder)
    trainer.train()
    peak, seconds = status("VmHWM") - base, statistics.median(b - a for a, b in pairwise(ends[1:]))
    torch.save(sample() - before, Path(folder, allowed))
    print("\n" + json.dumps([peak, seconds]))


def compare(name: str, share: float) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:

        def child(job: str, *more: str) -> str:
            command = [sys.executable, "-m", __spec__.name, "--child", job, name, folder, *more]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(done.stderr.strip().splitlines()[-1][:150])
            return done.stdout

        def run(allowed: int) -> tuple[int, float, torch.Tensor]:
            figures = json.loads(child("train", str(allowed)).splitlines()[-1])
            return *figures, torch.load(Path(folder, str(allowed)))

        child("save")
        most, seconds, expected = run(0)
        row: dict[str, Any] = {"run": name, "eager_mib": most >> 20, "share": share}
        try:
            peak, took, found = run(int(share * most))
        except RuntimeError as error:
            return row | {"failed": str(error)}
        error = float((found - expected).norm() / expected.norm())
        figures = {"peak": peak / most, "time": took / seconds, "error": error}
        return row | {key: float(f"{value:.3g}") for key, value in figures.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:2] == ["--child"]:
        {"save": save, "train": train}[sys.argv[2]](*sys.argv[3:])
    elif sys.argv[1:]:
        print(compare(sys.argv[1], float(sys.argv[2])))
    else:
        rows = [(compare(name, share), most) for name, share, most in TARGETS]
        print(*(row for row, _ in rows))
        met = (
            "peak" in row
            and row["peak"] <= row["share"]
            and row["time"] <= most
            and row["error"] <= 1e-2
            for row, most in rows
        )
        raise SystemExit(not all(met))
