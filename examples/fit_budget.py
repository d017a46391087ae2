"""Fits the training step of a ResNet into a budget, and checks it with a real step."""

import argparse
import sys

import torch
import torch.nn.functional as F
import torchvision

import memsave_fx
from memsave_fx.meter import peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="450MiB", help='such as 500M, 30%% or "min"')
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--plot", metavar="FILE", help="where to draw memory over the step")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    model = torchvision.models.resnet50().to(args.device)
    images = torch.randn(args.batch, 3, args.size, args.size, device=args.device)
    labels = torch.randint(1000, (args.batch,), device=args.device)

    def loss_fn(logits: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits, labels)

    try:
        report = memsave_fx.explain(model, (images,), loss_fn=loss_fn, budget=args.budget)
    except memsave_fx.MemsaveError as error:
        sys.exit(str(error))
    print(report)
    if args.plot:
        report.plot(args.plot)

    lean = torch.compile(model, backend="memsave", options={"budget": args.budget})
    peak = peak_bytes(lambda: loss_fn(lean(images)).backward(), args.device)
    print(f"\nmeasured peak {peak / 2**20:.1f} MiB, budget {report.budget / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
