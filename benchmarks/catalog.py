"""Every workload, by its name."""

from __future__ import annotations

import torch

from benchmarks.fields import FIELDS
from benchmarks.large import LARGE
from benchmarks.tuning import LONG, TUNING
from benchmarks.untidy import UNTIDY
from benchmarks.workloads import MODELS, Workload

WORKLOADS = MODELS | UNTIDY | FIELDS | TUNING | LONG | LARGE


def build(name: str, device: str) -> Workload:
    torch.manual_seed(0)
    with torch.device(device):
        return WORKLOADS[name]()
