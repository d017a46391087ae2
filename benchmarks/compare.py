"""Workloads with memsave and its peers: peak, step time, first-step time and error.

    python -m benchmarks.compare [WORKLOAD ...] [--methods METHOD ...]

Each result is added to a file as it comes, and one that is already there is not measured again.
The table and the plot show the whole file. Liger comes with: pip install liger-kernel
"""

from __future__ import annotations

import argparse
import json
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.catalog import WORKLOADS
from benchmarks.measure import METHODS, Row, add_arguments, compare
from benchmarks.present import draw, losses, table

LIGER = ["liger", "hf-checkpoint+liger"]


def _curve(method: str, *shares: str) -> list[str]:
    return [f"{method}:{share}" for share in shares]


# What the manual shows: the peers, and then our own points from the quickest to the leanest.
SHOWN = {
    "resnet101": [
        *("checkpoint", "selective", "inductor:0.2", "memsave"),
        *_curve("budget", "0.39", "0.25", "0.20"),
        "inductor-budget:0.25",
    ],
    "resnet101-no-conv": ["inductor:0.2", "memsave-inductor"],
    "resnet101-input": ["memsave", "memsave-inductor"],
    "efficientnet": [
        *("checkpoint", "inductor", "memsave"),
        *_curve("budget", "0.27", "0.20", "0.12"),
        "inductor-budget:0.25",
    ],
    "vit": [
        *("checkpoint", "selective", "inductor:0.2", "memsave"),
        *_curve("budget", "0.45", "0.30", "0.19"),
        "inductor-budget:0.30",
    ],
    "unet": ["checkpoint", "selective", "memsave", *_curve("budget", "0.55", "0.39", "0.25")],
    "nngp": ["checkpoint", "memsave"],
    "relu-resnet18": ["inductor", "memsave", "memsave-inductor"],
    "fractional": ["checkpoint", "inductor:0.2", "memsave", "memsave-inductor"],
    "fractional-branching": ["inductor", "inductor:0.2", "rewrite", "memsave-inductor"],
    "llama-lora": [
        *("checkpoint", "linear-ce", "hf-checkpoint+linear-ce", "chunker", "memsave-inductor"),
        *("step", *_curve("step", "0.25", "0.17", "0.10"), "step-inductor"),
    ],
    "lstm": ["checkpoint", "step", *_curve("step", "0.60", "0.38", "0.25")],
    "graph": ["checkpoint", "step"],
    "dice": ["checkpoint", "step"],
    "contrastive": ["checkpoint", "step"],
    "rays": ["checkpoint", *_curve("step", "0.50", "0.25", "0.12", "0.08")],
    "meta": ["step:0.45"],
    "scan": ["checkpoint", "step", "step:0.25"],
    "sentences": ["chunks", "step", "step:0.04"],
    "points": ["chunks", "step", "step:0.20"],
    "transducer": ["checkpoint", "step", "step:0.35"],
    "decoder": ["checkpoint", "step", "step:0.22"],
    "forces": ["checkpoint", "step", "step:0.20"],
    "fourier": ["checkpoint", "step", "step:0.25"],
    "ode": ["checkpoint", "step", "step:0.06"],
    "experts": [
        *("checkpoint", "chunker", "hf-checkpoint+linear-ce"),
        *("step", "step:0.22", "step-inductor"),
    ],
    "preference": ["checkpoint", *LIGER, "step", "step:0.12"],
    "distill": ["checkpoint", *LIGER, "step", *_curve("step", "0.18", "0.15", "0.12")],
    "long": ["step", "step:0.28"],
}


def read(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS)}")
    parser.add_argument("--methods", nargs="*", help=METHODS)
    parser.add_argument("--results", type=Path, default=Path("build/results.jsonl"))
    parser.add_argument("--plot", type=Path, help="draw time against memory into this file")
    parser.add_argument("--predict", action="store_true", help="add the peaks that a step reports")
    add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore", FutureWarning)
    torch.backends.cudnn.deterministic = True  # or a GPU differs even from itself
    args.results.parent.mkdir(parents=True, exist_ok=True)

    for workload in args.workloads or SHOWN:
        known = {row["method"] for row in read(args.results) if row["workload"] == workload}
        wanted = (
            SHOWN.get(workload, ["checkpoint", "step"]) if args.methods is None else args.methods
        )
        if args.methods is None and set(wanted) & set(LIGER) and not find_spec("liger_kernel"):
            print(f"{workload}: leaving out Liger, which is not installed", file=sys.stderr)
            wanted = [method for method in wanted if method not in LIGER]
        if missing := [method for method in wanted if method not in known]:
            for row in compare(workload, missing, args.repeats, args.device, args.predict):
                if row["method"] not in known:
                    with args.results.open("a") as file:
                        print(json.dumps(row), file=file)
                    print(json.dumps(row), file=sys.stderr)
    rows = read(args.results)
    print(table(rows), losses(rows), sep="\n\n")
    if args.plot:
        draw(rows).savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
