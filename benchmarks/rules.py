"""The peak of ResNet-101 in MiB, as one rule after another joins `only=`.

python -m benchmarks.rules
"""

from __future__ import annotations

import argparse
from functools import partial

import torch

from benchmarks.measure import clear, step
from benchmarks.workloads import vision
from memsave_fx.meter import peak_bytes

RULES = ["conv", "batch_norm", "relu", "pool", "recompute"]  # those that have ops in a ResNet
CASES = {"all": "parameters", "both": "parameters and input", "no-conv": "all but the convolutions"}


def peaks(trained: str, batch: int, device: str) -> list[int]:
    with torch.device(device):
        load = vision("resnet101", batch, trained)
    runs = [load.model]
    for count in range(1, len(RULES) + 1):
        runs.append(torch.compile(load.model, backend="memsave", options={"only": RULES[:count]}))
    found = []
    for run in runs:
        torch.compiler.reset()
        clear(load)
        found.append(round(peak_bytes(partial(step, load, run), device) / 2**20))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print("| gradients of | eager |", " | ".join(f"+ `{rule}`" for rule in RULES), "|")
    print("|---" * (len(RULES) + 2) + "|")
    for trained, name in CASES.items():
        cells = name, *peaks(trained, args.batch, args.device)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
