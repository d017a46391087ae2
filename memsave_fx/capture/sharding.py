"""What FSDP holds round the graphs that it calls, which a budget has to cover too."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from torch import nn


def is_sharded(module: nn.Module | None) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # which is slow to import
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def gathered_bytes(model: nn.Module) -> int:
    """Of the weights that are gathered now, and of the largest group, which may be next."""
    groups = [list(_own_weights(module)) for module in model.modules() if is_sharded(module)]
    whole = (weight for group in groups for weight in group if not hasattr(weight, "placements"))
    return sum(map(_nbytes, whole)) + max(sum(map(_nbytes, group)) for group in groups)


def _own_weights(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        yield from () if is_sharded(child) else _own_weights(child)


def _nbytes(weight: nn.Parameter) -> int:
    return weight.numel() * weight.element_size()
