"""What FSDP holds round the graphs that it calls, which a budget has to cover too."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

# Of the largest group: its weights, the buffer that they arrive in, that of the next group, and
# two buffers of gradients on their way out.
_BUFFERS = 5


class Sharding(NamedTuple):
    reserve: int = 0
    shards: int = 1  # a process keeps one of so many parts of each gradient


def is_sharded(module: nn.Module | None) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # which is slow to import
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def sharding_of(model: nn.Module | None) -> Sharding:
    """Ask between forward and backward, which shows the weights that stay gathered."""
    modules = model.modules() if model is not None else ()
    groups = [list(_own_weights(module)) for module in modules if is_sharded(module)]
    if not any(groups):
        return Sharding()
    weights = [weight for group in groups for weight in group]
    gathered = sum(_nbytes(weight) for weight in weights if _shards(weight) == 1)
    largest = max(sum(map(_nbytes, group)) for group in groups)
    shards = min((count for count in map(_shards, weights) if count > 1), default=1)
    return Sharding(gathered + _BUFFERS * largest, shards)


def _own_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        yield from () if is_sharded(child) else _own_weights(child)


def _nbytes(weight: nn.Parameter) -> int:
    return weight.numel() * weight.element_size()


def _shards(weight: Any) -> int:
    places = enumerate(getattr(weight, "placements", ()))
    return math.prod(weight.device_mesh.size(dim) for dim, place in places if place.is_shard())
