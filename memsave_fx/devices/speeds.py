"""The speeds and sizes of the devices that plans are made for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from memsave_fx.devices.absent import planned_gpu
from memsave_fx.errors import OptionError
from memsave_fx.ir.device import Device

CPU = Device(
    "CPU", bandwidth=10, flops=160, convolution_flops=160, half_flops=160, launch=2000,
    replay=30_000, cache=2**22, granule=1, tile=2**19,  # a tile should stay in the cache
)  # fmt: skip
_GRANULE = 512
_USABLE = 0.98  # of the size in a card's name
_OF_BANDWIDTH, _OF_FLOPS = 0.85, 0.7  # how much of a data sheet's speed a large kernel reaches
_TILE = 2**15  # elements for each GB/s, so that a pass over a tile far outlasts its Python


class Card(NamedTuple):
    """By its maker's data sheet. Products are in dense TFLOP/s."""

    name: str
    gibibytes: float  # as torch reports them
    bandwidth: int  # in GB/s
    float32: float
    tf32: float  # the same as `float32` on a card that has none
    half: float
    variant: str = ""  # a word that tells it from the first card of its name

    def device(self) -> Device:
        """Under torch's present settings, by which only convolutions use TF32 unless told to."""
        backends = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
        is_tf32 = (backend.fp32_precision == "tf32" for backend in backends)
        peaks = (*(self.tf32 if each else self.float32 for each in is_tf32), self.half)
        products, convolutions, half = (1000 * _OF_FLOPS * peak for peak in peaks)
        return Device(
            self.name, _OF_BANDWIDTH * self.bandwidth, products, convolutions, half, launch=2000,
            replay=4000, cache=0, granule=_GRANULE, tile=_TILE * self.bandwidth, is_gpu=True,
        )  # fmt: skip


CARDS = (
    Card("H200", 139, 4800, 67, 495, 990),
    Card("H100", 79, 3350, 67, 495, 990),
    Card("H100", 79, 2000, 51, 378, 756, "pcie"),
    Card("A100", 39, 1555, 19.5, 156, 312),
    Card("A100", 80 * _USABLE, 2039, 19.5, 156, 312, "80gb"),
    Card("A10", 22, 600, 31.2, 62.5, 125),
    Card("L40S", 44, 864, 91.6, 183, 362),
    Card("L4", 22, 300, 30.3, 60, 121),
    Card("V100", 15.7, 900, 15.7, 15.7, 125),
    Card("V100", 32 * _USABLE, 900, 15.7, 15.7, 125, "32gb"),
    Card("T4", 14.7, 320, 8.1, 8.1, 65),
    Card("RTX 4090", 23.5, 1008, 82.6, 82.6, 165),
    Card("RTX 4090", 15.7, 576, 33, 33, 66, "laptop"),
    Card("RTX 3090", 23.5, 936, 35.6, 35.6, 71),
)
_TYPICAL = Card("GPU", 0, 2000, 30, 156, 312)


def _find(name: str) -> Card | None:
    """Such as "h100", "rtx4090", "4090" or "NVIDIA A100-SXM4-80GB"."""
    spaced = re.sub(r"\b([ahltv])[ -](?=\d)", r"\1", name.lower().replace("_", " "))
    words = re.findall(r"[a-z0-9]+", spaced.replace("rtx", " ").replace("a10g", "a10"))
    words += ["", f"{_size_in(name)}gb"]
    named = (card for card in reversed(CARDS) if card.name.lower().split()[-1] in words)
    return next((card for card in named if card.variant in words), None)


def _size_in(name: str) -> int:
    """As in "80GB", "80G", "A100 80", or the slice "1g.5gb"."""
    spellings = r"(?<![a-z\d])(?:(\d{1,3}) ?gi?b|(\d{2,3}) ?gi?|(?<=\d[ -])(\d\d)$)\b"
    size = re.search(spellings, name.lower().strip())
    return int(size[size.lastindex or 0]) if size else 0


def _card_named(name: object) -> Card:
    if card := isinstance(name, str) and _find(name):
        return card
    known = ", ".join(dict.fromkeys(card.name for card in CARDS))
    raise OptionError(f"Unknown `gpu`: {name!r}. The known ones are: {known}.")


def gpu_named(name: object) -> Device:
    return _card_named(name).device()


def memory_of_card(name: str) -> int:
    """A size in the name counts, even if the table has no such card."""
    known, named = _card_named(name).gibibytes, _size_in(name) * _USABLE
    is_other = named and abs(named - known) > named / 8
    return int(2**30 * (named if is_other else known))


def card_that_holds(size: int) -> str | None:
    cards = (card for card in CARDS if card.gibibytes * 2**30 >= size)
    card = min(cards, key=lambda card: card.gibibytes, default=None)
    return card and f"{card.name} {card.variant.upper()}".strip()


def is_present(name: str) -> bool:
    return torch.cuda.is_available() and _find(torch.cuda.get_device_name()) == _card_named(name)


def device_of(tensors: Iterable[Tensor]) -> Device:
    """A device other than a CUDA one is taken to be like a CPU."""
    if planned := planned_gpu.get():
        return planned
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    return CPU if gpu is None else _card_in(gpu).device()


@cache
def _card_in(gpu: torch.device) -> Card:
    name = torch.cuda.get_device_name(gpu) if torch.cuda.is_available() else ""
    return (_find(name) or _TYPICAL)._replace(name=f"{name} ({gpu.type})".strip())


def granule_of(device: torch.device) -> int:
    return _GRANULE if device.type == "cuda" else CPU.granule
