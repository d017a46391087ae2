"""The speeds of this GPU, in the units of `memsave_fx/devices/speeds.py`.

python -m benchmarks.speeds
"""

from __future__ import annotations

import json
from collections.abc import Callable

import torch

from benchmarks.measure import seconds


def nanoseconds(work: Callable[[], object], repeats: int = 20) -> float:
    def many() -> None:
        for _ in range(repeats):
            work()

    return 1e9 * min(seconds(many, torch.device("cuda")) for _ in range(3)) / repeats


def measure() -> dict[str, float]:
    x, tiny = torch.randn(8192, 8192, device="cuda"), torch.ones(8, device="cuda")
    half, operations = x.bfloat16(), 2 * len(x) ** 3
    speeds = {
        "bandwidth": 3 * x.nbytes / nanoseconds(lambda y=-x: x + y),
        "flops": operations / nanoseconds(lambda: x @ x, 3),
        "half_flops": operations / nanoseconds(lambda: half @ half),
        "launch": nanoseconds(lambda: tiny + tiny, 1000),
    }
    torch.set_float32_matmul_precision("high")
    return speeds | {"tf32_flops": operations / nanoseconds(lambda: x @ x)}


if __name__ == "__main__":
    found = {name: round(value) for name, value in measure().items()}
    print(json.dumps({"gpu": torch.cuda.get_device_name(), **found}))
