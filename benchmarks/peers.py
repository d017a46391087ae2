"""What people would use in place of memsave. Each changes a workload, and several may be joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from benchmarks.workloads import Workload

aten = torch.ops.aten
PRODUCTS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


def by_hand(load: Workload, **settings: Any) -> None:
    blocks = [module for module in load.model.modules() if isinstance(module, load.blocks)]
    if not blocks:
        raise SystemExit("this workload has no blocks to checkpoint; choose another method")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **settings)


def selective(load: Workload) -> None:
    by_hand(load, context_fn=partial(create_selective_checkpoint_contexts, PRODUCTS))


def transformers_own(load: Workload) -> None:
    load.model.gradient_checkpointing_enable()


def fused_head(name: str, load: Workload) -> None:
    if name not in load.fused:
        raise SystemExit(f"this workload's loss has no form for {name}; choose another method")
    load.loss = load.fused[name]


def chunker(load: Workload) -> None:
    """The loss is compiled too, as the chunker must see it."""
    load.loss = torch.compile(load.loss, options={"auto_chunker.enable": True})


PEERS: dict[str, Callable[[Workload], None]] = {
    "checkpoint": by_hand,
    "selective": selective,
    "hf-checkpoint": transformers_own,
    "linear-ce": partial(fused_head, "linear-ce"),
    "liger": partial(fused_head, "liger"),
    "chunks": partial(fused_head, "chunks"),
    "chunker": chunker,
}
