"""An ordinary training script on random images, to run with `python` or `memsave-fx run`."""

import argparse

import torch
import torch.nn.functional as F
import torchvision

from memsave_fx.meter import peak_bytes  # only to print the peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.get_model(args.model, num_classes=10).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def backward() -> None:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        print(f"loss {loss.item():.4f}", end=", ")

    for _ in range(args.steps):
        images = torch.randn(args.batch, 3, args.size, args.size, device=device)
        labels = torch.randint(10, (args.batch,), device=device)
        optimizer.zero_grad()
        print(f"peak {peak_bytes(backward, device) / 2**20:.0f} MiB")
        optimizer.step()


if __name__ == "__main__":
    main()
