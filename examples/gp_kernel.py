"""Trains the kernel of an infinitely wide CNN in less memory than `no_grad` needs to compute it."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Patches:
    """The covariances, pixel by pixel, between two sets of images and within each."""

    cross: Tensor  # (n * m, 1, height, width)
    left: Tensor  # (n, 1, height, width)
    right: Tensor  # (m, 1, height, width)
    is_one_set: bool

    @classmethod
    def of(cls, x: Tensor, z: Tensor, is_one_set: bool) -> Patches:
        cross = (x.unsqueeze(1) * z).mean(2).view(-1, 1, x.size(2), x.size(3))
        return cls(cross, (x * x).mean(1, keepdim=True), (z * z).mean(1, keepdim=True), is_one_set)


class Convolution(nn.Module):
    def __init__(self, size: int, padding: int) -> None:
        super().__init__()
        self.size, self.padding = size, padding
        self.weight_variance = nn.Parameter(torch.tensor(2.0))
        self.bias_variance = nn.Parameter(torch.tensor(0.1))

    def propagate(self, given: Patches) -> Patches:
        box = torch.ones(1, 1, self.size, self.size, dtype=given.cross.dtype)
        box = box * self.weight_variance / self.size**2
        parts = given.cross, given.left, given.right
        blurred = [F.conv2d(t, box, padding=self.padding) + self.bias_variance for t in parts]
        return Patches(*blurred, given.is_one_set)


class ReLU(nn.Module):
    def propagate(self, given: Patches) -> Patches:
        height, width = given.cross.size(2), given.cross.size(3)
        cross = given.cross.view(given.left.size(0), given.right.size(0), height, width)
        product = given.left * given.right.view(-1, height, width) + 1e-30
        cosine = (cross * product.rsqrt()).clamp(-1 + 1e-6, 1 - 1e-6)
        sine = (product - cross**2).clamp(min=1e-6).sqrt()
        cross = (sine + (math.pi - cosine.acos()) * cross) / (2 * math.pi)
        left, right = given.left / 2, given.right / 2
        if given.is_one_set:  # the diagonal is known exactly
            eye = torch.eye(cross.size(0))[:, :, None, None]
            cross = (1 - eye) * cross + eye * left
        return Patches(cross.view(-1, 1, height, width), left, right, given.is_one_set)


class WideCNN(nn.Module):
    """`model(x)` is the kernel matrix of 28 x 28 images; `model(x, z)`, that between two sets."""

    def __init__(self, depth: int = 7, size: int = 7) -> None:
        super().__init__()
        hidden = (layer for _ in range(depth) for layer in (Convolution(size, size // 2), ReLU()))
        self.layers = nn.ModuleList([*hidden, Convolution(28, 0)])

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        patches = Patches.of(x, x if z is None else z, z is None)
        for layer in self.layers:
            patches = layer.propagate(patches)
        return patches.cross.view(x.size(0), -1)


def main() -> None:
    from meter import print_peak

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=60)
    parser.add_argument("--budget", help="such as 512MiB")
    parser.add_argument("--no-eager", action="store_true", help="for sizes that eager cannot hold")
    args = parser.parse_args()
    model, x = WideCNN(), torch.rand(args.images, 1, 28, 28)
    lean = torch.compile(model, backend="memsave", options={"budget": args.budget})

    if not args.no_eager:
        print_peak("eager", lambda: model(x).square().mean().backward())
        print_peak("eager, no_grad", torch.no_grad()(lambda: model(x)))
    print_peak("memsave", lambda: lean(x).square().mean().backward())


if __name__ == "__main__":
    main()
