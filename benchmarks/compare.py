"""Every workload with memsave and its peers: peak, step time, first-step time and error.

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
from benchmarks.fields import FIELDS
from benchmarks.measure import METHODS, Row, add_arguments, compare
from benchmarks.present import draw, losses, table
from benchmarks.tuning import LONG, TUNING
from benchmarks.untidy import UNTIDY
from benchmarks.workloads import MODELS

BY_BLOCK, INDUCTOR = ["checkpoint", "selective"], ["inductor", "inductor:0.2"]
OWN_LOSS = ["linear-ce", "hf-checkpoint+linear-ce", "chunker"]
LIGER = ["liger", "hf-checkpoint+liger"]
HEADS = dict.fromkeys(("gpt2", "llama-lora", "experts"), OWN_LOSS)
HEADS |= {"checkpointed": ["linear-ce"], "preference": LIGER, "distill": LIGER}
OURS = ["memsave", "budget:0.39", "budget:0.25", "budget:0.20", "budget:min", "memsave-inductor"]
STEPS = ["memsave", "step", "step:0.45", "step:0.25", "step:0.12", "step-inductor"]
# For each field, its usual remedy and then a tight budget.
REMEDIES = {
    "sentences": ["chunks", "step:0.04"],
    "points": ["chunks", "step:0.20"],
    "transducer": ["checkpoint", "step:0.35"],
    "decoder": ["checkpoint", "step:0.22"],
    "forces": ["checkpoint", "step:0.20"],
    "fourier": ["checkpoint", "step:0.25"],
    "ode": ["checkpoint", "step:0.06"],
}


def methods_for(workload: str) -> list[str]:
    if workload in FIELDS:
        return ["step", *REMEDIES[workload]]
    if workload in LONG:
        return ["step", "step:0.28"]
    has_blocks = workload not in ("vgg16-input", "relu-resnet18", "meta", "checkpointed")
    # Selective checkpoints refuse a model that changes a convolution's result in place.
    by_block = ["checkpoint"] if workload == "efficientnet" else BY_BLOCK
    peers = by_block * has_blocks + HEADS.get(workload, [])
    if workload in UNTIDY | TUNING:
        return STEPS + peers
    ours = [*OURS, "rewrite"] if workload.endswith("branching") else OURS
    return ours + STEPS[1:] * (workload in HEADS) + peers + INDUCTOR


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

    for workload in args.workloads or MODELS | UNTIDY | FIELDS | TUNING:
        known = {row["method"] for row in read(args.results) if row["workload"] == workload}
        wanted = methods_for(workload) if args.methods is None else args.methods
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
