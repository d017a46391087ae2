"""The loss and the backward pass that the analysis assumes after a forward pass."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import modes, private
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.trace.saves import walk

_MOST_COPIES = 6  # of a weight, in its update


class _UnknownLoss(private.Function):
    """Sends a dense gradient to every output."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.layouts = [(t.shape, t.dtype, t.device) for t in outputs]
        return outputs[0].new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty(s, dtype=dtype, device=device) for s, dtype, device in ctx.layouts)


def unknown_loss(roots: list[Tensor]) -> Tensor:
    """A scalar whose backward allocates what the analysis takes any loss to."""
    with torch.enable_grad():
        return _UnknownLoss.apply(*roots)


def loss_input_bytes(roots: list[Tensor]) -> int:
    return sum(root.numel() * max(4, root.element_size()) for root in roots if root.dim())


def roots_of(results: Any) -> list[Tensor]:
    """The results from which backward starts: all but those that a scalar among them is made of."""
    roots = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    scalars = [root.grad_fn for root in roots if root.dim() == 0]
    upstream = set(walk(scalars)) if len(scalars) < len(roots) else set()
    return [root for root in roots if root.dim() == 0 or root.grad_fn not in upstream]


def _use_up(most: int, weight: Tensor) -> None:
    weight.new_empty(min(most, _MOST_COPIES * weight.nbytes), dtype=torch.uint8)
    weight.grad = None


def backward_from(loss: Tensor, update: int | None = None) -> list[Tensor]:
    """Returns the leaves that got a gradient. `update` is as in `Budget`."""
    leaves = [node.variable for node in walk([loss.grad_fn]) if hasattr(node, "variable")]
    # A real tensor that slipped in must not get a fake gradient. But a reentrant checkpoint
    # refuses `inputs`, so they are named only when that is needed.
    if fakes := [leaf for leaf in leaves if private.is_fake(leaf)]:
        for leaf in fakes:
            if update is not None and isinstance(leaf, nn.Parameter):
                leaf.register_post_accumulate_grad_hook(partial(_use_up, update))
        # On this thread, which holds the lock for planning and the context of the analysis.
        with modes.no_autocast(), torch.autograd.set_multithreading_enabled(False):
            torch.autograd.backward(loss, inputs=None if len(fakes) == len(leaves) else fakes)
    return fakes
