"""Trains on several processes, with and without memsave.

torchrun --nproc-per-node=2 examples/distributed.py [--fsdp] [--budget 40%]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from memsave_fx.meter import peak_bytes


def build(layers: int, is_sharded: bool, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    blocks = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(layers)]
    model = nn.Sequential(*blocks, nn.Linear(128, 1)).to(device)
    if not is_sharded:
        return nn.parallel.DistributedDataParallel(model)
    for block in blocks:
        fully_shard(block)
    return fully_shard(model)


def train(model: nn.Module, device: torch.device) -> tuple[int, list[torch.Tensor]]:
    """The peak of the last step, and this process's share of the weights."""
    torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.randn(3, 16, 128, 128, device=device):
        optimizer.zero_grad()
        peak = peak_bytes(lambda batch=batch: model(batch).square().mean().backward(), device)
        optimizer.step()
    return peak, [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", action="store_true", help="shard the weights, in place of DDP")
    parser.add_argument("--budget", default="40%", help="for each process")
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with: torchrun --nproc-per-node=2 examples/distributed.py")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    before, expected = train(build(args.layers, args.fsdp, device), device)
    model = build(args.layers, args.fsdp, device)
    lean = torch.compile(model, backend="memsave", options={"budget": args.budget})
    after, found = train(lean, device)
    difference = max((a - b).abs().max() for a, b in zip(found, expected, strict=True) if a.numel())
    print(
        f"rank {dist.get_rank()}: peak {before / 2**20:.0f} MiB in eager, {after / 2**20:.0f} MiB "
        f"with memsave; largest weight difference {difference:.1e}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
