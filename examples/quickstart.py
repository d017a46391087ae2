"""Trains a ResNet for a few steps, with and without memsave, and compares the two runs."""

import argparse
import copy
import statistics
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes


def build(name: str | None) -> nn.Module:
    if name is None:
        import torchvision

        return torchvision.models.resnet50()
    import timm

    try:
        return timm.create_model(f"hf-hub:{name}" if "/" in name else name, pretrained=True)
    except Exception as error:
        sys.exit(f"Cannot load {name!r} with timm: {str(error).splitlines()[0]}")


def train(model: nn.Module, batches: list) -> tuple[int, float, list[torch.Tensor]]:
    """The peak of the first step, the median time of the others, and the last gradients."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(images: torch.Tensor, labels: torch.Tensor) -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # waits for a GPU
        return time.perf_counter() - start

    peak = peak_bytes(lambda: step(*batches[0]), batches[0][0].device)
    seconds = statistics.median(step(*batch) for batch in batches[1:])
    return peak, seconds, [weight.grad for weight in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="pretrained weights, such as timm/resnet50.a1_in1k")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.steps < 2 or args.batch < 2:
        parser.error("--steps and --batch must be at least 2")

    torch.manual_seed(0)
    if args.device != "cpu":
        torch.backends.cudnn.deterministic = True  # or a GPU differs even from itself
    model = build(args.model).to(args.device).train()
    images = torch.randn(args.steps, args.batch, 3, args.size, args.size, device=args.device)
    labels = torch.randint(10, (args.steps, args.batch), device=args.device)
    batches = list(zip(images, labels, strict=True))

    # torch.compile(model, backend="memsave") saves the same, but has no graph to print.
    lean = memsave_fx.rewrite(copy.deepcopy(model), (images[0],))
    print("The rewritten graph starts:\n")
    lines = [line.split(";")[0] for line in lean.code.strip().splitlines()]
    print(*lines[:24], "    ...\n", sep="\n")

    gradients = []
    for name, run in (("eager", model), ("memsave", lean)):
        torch.manual_seed(1)
        peak, seconds, found = train(run, batches)
        gradients.append(found)
        print(f"{name:8} peak {peak / 2**20:7.0f} MiB    step {seconds:6.2f} s")
    difference = max((a - b).abs().max().item() for a, b in zip(*gradients, strict=True))
    print(f"largest gradient difference after {args.steps} steps: {difference:.1e}")


if __name__ == "__main__":
    main()
