"""The speeds of the devices that plans are made for. Only their ratios matter."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from torch import Tensor

from memsave_fx.errors import OptionError
from memsave_fx.ir.device import Device

# A tile should stay in the cache.
CPU = Device("CPU", 10, 160, 160, launch=2000, replay=30_000, cache=2**22, granule=1, tile=2**19)


def _gpu(name: str, bandwidth: int, teraflops: int, half_teraflops: int) -> Device:
    # A tile should take far longer than its launch. Most of a replay's Python overlaps kernels.
    speeds = bandwidth, 1000 * teraflops, 1000 * half_teraflops
    return Device(name, *speeds, launch=2000, replay=4000, cache=0, granule=512, tile=2**24)


# Rounded peak figures, with TF32 where a card has it. None has been measured.
GPUS = (
    _gpu("H200", 4800, 495, 990),
    _gpu("H100", 3350, 495, 990),
    _gpu("A100", 2000, 156, 312),
    _gpu("A10", 600, 62, 125),
    _gpu("L40S", 860, 183, 362),
    _gpu("L4", 300, 60, 121),
    _gpu("V100", 900, 16, 125),
    _gpu("T4", 320, 8, 65),
    _gpu("RTX 4090", 1010, 83, 165),
    _gpu("RTX 3090", 940, 36, 71),
)
# In GiB, as torch reports them. A card that comes in two sizes has the smaller.
_SIZES = {"H200": 139, "H100": 79, "A100": 39, "A10": 22, "L40S": 44, "L4": 22, "V100": 15.7}
_SIZES |= {"T4": 14.7, "RTX 4090": 23.5, "RTX 3090": 23.5}
_USABLE = 0.98  # of the size in a card's name
_TYPICAL_GPU = _gpu("GPU", 2000, 156, 312)


def _find(name: str) -> Device | None:
    """Such as "h100", "rtx4090", "4090" or "NVIDIA A100-SXM4-80GB"."""
    spaced = re.sub(r"\b([ahltv])[ -](?=\d)", r"\1", name.lower().replace("_", " "))
    words = re.findall(r"[a-z0-9]+", spaced.replace("rtx", " ").replace("a10g", "a10"))
    return next((gpu for gpu in GPUS if gpu.name.lower().split()[-1] in words), None)


def gpu_named(name: object) -> Device:
    if gpu := isinstance(name, str) and _find(name):
        return gpu
    known = ", ".join(gpu.name for gpu in GPUS)
    raise OptionError(f"Unknown `gpu`: {name!r}. The known ones are: {known}.")


def memory_of_card(name: str) -> int:
    """A size in the name, as in "A100 80GB", counts."""
    gpu, size = gpu_named(name), re.search(r"(?<![a-z\d])(\d{2,3}) ?gi?b?\b", name.lower())
    named = size and int(size[1]) * _USABLE
    is_other = named and abs(named - _SIZES[gpu.name]) > named / 8
    return int(2**30 * (named if named and is_other else _SIZES[gpu.name]))


def card_that_holds(size: int) -> str | None:
    names = (name for name, gibibytes in _SIZES.items() if gibibytes * 2**30 >= size)
    return min(names, key=_SIZES.__getitem__, default=None)


def is_present(name: str) -> bool:
    return torch.cuda.is_available() and _find(torch.cuda.get_device_name()) == gpu_named(name)


def device_of(tensors: Iterable[Tensor]) -> Device:
    """A device other than a CUDA one is taken to be like a CPU."""
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    if gpu is None:
        return CPU
    name = torch.cuda.get_device_name(gpu) if torch.cuda.is_available() else ""
    return (_find(name) or _TYPICAL_GPU)._replace(name=f"{name} ({gpu.type})".strip())


def granule_of(device: torch.device) -> int:
    return (CPU if device.type != "cuda" else _TYPICAL_GPU).granule
