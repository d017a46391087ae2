"""A step that runs out of memory, and the two lines that make it fit.

The step refines its estimate in a loop that ends on a value, so it is no single graph. The script
first makes the machine small: it caps the GPU's allocator or, on Linux, the process's data.
"""

import argparse
import re
import resource
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memsave_fx

ROOM = 2 * 2**30  # bytes


def make_machine_small(device: str) -> None:
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])
    else:
        used = re.findall(r"VmData:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]
        resource.setrlimit(resource.RLIMIT_DATA, (1024 * int(used) + ROOM,) * 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Tanh()).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    clean = torch.randn(160_000, 64, device=device)
    noisy = clean + torch.randn_like(clean)

    def loss_fn(estimate: Tensor, target: Tensor) -> Tensor:
        for _ in range(20):
            change = model(estimate)
            estimate = estimate - 0.1 * change
            if change.abs().max() < 1e-3:
                break
        return F.mse_loss(estimate, target)

    make_machine_small(device)
    try:
        loss_fn(noisy, clean).backward()
    except RuntimeError as error:
        print(f"eager: {error}\n")

    train = memsave_fx.step(loss_fn, budget="1GiB")
    for _ in range(2):
        optimizer.zero_grad()
        loss = train(noisy, clean)  # runs backward too
        optimizer.step()
        print(f"memsave: loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
