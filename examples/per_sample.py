"""Per-sample gradients of a small CNN: the memory, time and error of each algorithm."""

import argparse
import time
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memsave_fx


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inner, outer, padding in ((1, 128, 0), (128, 256, 1), (256, 64, 0), (64, 32, 0)):
        layers += [nn.Conv2d(inner, outer, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, padding)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))


def one_by_one(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
    weights = dict(model.named_parameters())
    pairs = zip(images.split(1), labels.split(1), strict=True)
    rows = [
        torch.autograd.grad(F.cross_entropy(model(x), y), [*weights.values()]) for x, y in pairs
    ]
    return {name: torch.stack([row[i] for row in rows]) for i, name in enumerate(weights)}


def main() -> None:
    from memsave_fx.meter import peak_bytes

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    batch = parser.parse_args().batch
    model, images, labels = small_cnn(), torch.randn(batch, 1, 28, 28), torch.randint(10, (batch,))
    job = model, F.cross_entropy, images, labels

    expected = one_by_one(model, images, labels)
    print(f"the result alone takes {sum(t.nbytes for t in expected.values()) / 2**20:.0f} MiB")
    methods = {"a loop": partial(one_by_one, model, images, labels)} | {
        name: partial(memsave_fx.per_sample_grads, *job, algorithm=name)
        for name in ("unfold", "grouped", "auto")
    }
    for name, method in methods.items():
        peak, start = peak_bytes(method), time.perf_counter()
        found = method()
        seconds = time.perf_counter() - start
        error = max((found[key] - rows).norm() / rows.norm() for key, rows in expected.items())
        print(f"{name:8} peak {peak / 2**20:5.0f} MiB    {seconds:5.2f} s    error {error:.1e}")

    stats = memsave_fx.per_sample_stats(*job, clip=1.0)
    print(f"the gradients' norms go from {stats.norms.min():.2f} to {stats.norms.max():.2f}")


if __name__ == "__main__":
    main()
