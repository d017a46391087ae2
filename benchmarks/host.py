"""The Python cost of a step, as a ratio to eager's: what a GPU would have to wait for.

    python -m benchmarks.host [--device cuda]

The models are deep and so thin that their kernels take almost no time. A budget forces a real
plan on them, so that leaving small models alone does not count as a gain.
"""

from __future__ import annotations

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import clear, prepare, step
from benchmarks.workloads import Workload, classifier, own_loss
from memsave_fx.meter import peak_bytes

METHODS = ("checkpoint", "memsave", "budget:0.6", "step:0.6", "step:9")  # the last has room


class Bottleneck(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inner, outer, size in ((8, 2, 1), (2, 2, 3), (2, 8, 1)):
            conv = nn.Conv2d(inner, outer, size, padding=size // 2, bias=False)
            layers += [conv, nn.BatchNorm2d(outer), nn.ReLU(True)]
        self.body = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + x).relu()


def thin_resnet() -> Workload:
    blocks = [Bottleneck() for _ in range(33)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    return classifier(model, torch.randn(1, 8, 8, 8), (Bottleneck,))


class Watchful(nn.Module):
    """It reads a value, which breaks the graph."""

    def forward(self, x: Tensor) -> Tensor:
        if x.isnan().any():
            raise ValueError("diverged")
        return x


def broken_resnet() -> Workload:
    blocks = [nn.Sequential(*(Bottleneck() for _ in range(16))) for _ in range(2)]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)

    class Net(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return self[3](self[2](self[1](self[0](x))))

    model = Net(blocks[0], Watchful(), blocks[1], nn.Sequential(*ends))
    return classifier(model, torch.randn(4, 8, 8, 8), (Bottleneck,))


def thin_llama() -> Workload:
    import transformers as hf

    config = hf.LlamaConfig(
        hidden_size=8, intermediate_size=16, num_hidden_layers=16, num_attention_heads=2,
        vocab_size=32, use_cache=False,
    )  # fmt: skip
    model, tokens = hf.LlamaForCausalLM(config), torch.randint(32, (1, 32))
    return own_loss(model, (type(model.model.layers[0]),), tokens)


def seconds(load: Workload, run: Callable[..., Any]) -> float:
    clear(load)
    start = time.process_time()
    step(load, run)
    return time.process_time() - start


def ratio(make: Callable[[], Workload], method: str, device: str) -> float:
    torch.compiler.reset()
    with torch.device(device):
        eager, load = make(), make()
    run = prepare(method, load, peak_bytes(lambda: step(eager, eager.model), device))
    pairs = [seconds(load, run) / seconds(eager, eager.model) for _ in range(45)]
    return round(statistics.median(pairs[4:]), 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for make in (thin_resnet, broken_resnet, thin_llama):
        print(
            make.__name__, {method: ratio(make, method, device) for method in METHODS}, flush=True
        )
