"""A hand-written activation with a trainable parameter, in about the memory of a ReLU."""

import argparse
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memsave_fx


class FractionalSELU(nn.Module):
    """A fractional derivative of SELU, whose order is trained. Eager keeps a dozen tensors."""

    def __init__(self, branches: bool = False) -> None:
        super().__init__()
        self.branches = branches
        self.raw_order = nn.Parameter(torch.tensor(-1.0))

    def gamma(self, z: Tensor) -> Tensor:
        if self.branches and z < 0.01:  # a branch on a tensor's value, which no tracer captures
            return math.pi / ((math.pi * z).sin() * self.gamma(1 - z))
        return z.lgamma().exp()

    def forward(self, x: Tensor) -> Tensor:
        order = 0.1 + 1.8 * self.raw_order.sigmoid()
        above = 1.05 * (torch.where(x > 0, x + 1, 1.0) ** (1 - order) - 1) / self.gamma(2 - order)
        negative, below = torch.where(x <= 0, x, 0.0), 0.0
        for k in range(3):
            term = ((negative - k).exp() - math.exp(-k)) * self.gamma(1 + order)
            below = below + (-1) ** k * term / (math.factorial(k) * self.gamma(1 - k + order))
        return torch.where(x > 0, above, 1.76 * 0.9**-order * below)


def resnet18(activation: Callable[[], nn.Module]) -> nn.Module:
    import torchvision

    model = torchvision.models.resnet18(num_classes=10)
    for module in list(model.modules()):
        if hasattr(module, "relu"):
            module.relu = activation()
    return model


def main() -> None:
    from meter import print_peak

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=128, help="the side of an image")
    args = parser.parse_args()
    images = torch.randn(args.batch, 3, args.size, args.size)
    labels = torch.randint(10, (args.batch,))

    plain, branching = resnet18(FractionalSELU), resnet18(lambda: FractionalSELU(branches=True))
    for name, model in {
        "ReLU, eager": resnet18(nn.ReLU),
        "fractional, eager": plain,
        "fractional, memsave": torch.compile(plain, backend="memsave"),
        "branching, rewrite": memsave_fx.rewrite(branching, (images,)),
    }.items():
        model.zero_grad()
        print_peak(name, lambda model=model: F.cross_entropy(model(images), labels).backward())


if __name__ == "__main__":
    main()
