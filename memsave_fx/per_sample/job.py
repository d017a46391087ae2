"""One request for per-sample gradients, and how a tile of its samples is run.

`vmap` shows the model one sample at a time, so nothing is assumed about where it keeps its batch.
Each sample gets its own view of every weight, and ordinary autograd differentiates their losses.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat.private import pytree
from memsave_fx.errors import OptionError
from memsave_fx.per_sample.conv import ALGORITHMS
from memsave_fx.per_sample.layers import Layers
from memsave_fx.per_sample.rows import Rows
from memsave_fx.trace.snapshot import Snapshot


@dataclass(frozen=True)
class Job:
    model: nn.Module
    loss_fn: Callable[[Any, Any], Tensor]
    data: tuple[tuple[Any, ...], dict[str, Any], Any]  # positional inputs, keyword ones, targets
    batch: int
    algorithm: str

    @classmethod
    def of(cls, model: nn.Module, loss_fn: Any, inputs: Any, targets: Any, algorithm: str) -> Job:
        if algorithm not in ALGORITHMS:
            valid = ", ".join(ALGORITHMS)
            raise OptionError(f"Unknown `algorithm`: {algorithm!r}. The valid ones are: {valid}.")
        if not callable(loss_fn):
            wanted = "a function of output and target"
            raise OptionError(f"`loss_fn` must be {wanted}, not {loss_fn!r}.")
        if not isinstance(inputs, Tensor | tuple | list | Mapping):
            kind = type(inputs).__name__
            raise OptionError(f"`inputs` must be a tensor, a tuple or a dict, not {kind}.")
        if isinstance(inputs, Mapping):
            inputs = dict(inputs)
        args = (inputs,) if isinstance(inputs, Tensor) else inputs
        data = ((), args, targets) if isinstance(args, dict) else (tuple(args), {}, targets)
        job = cls(model, loss_fn, data, _batch_size(inputs, targets), algorithm)
        if not job.weights():
            raise OptionError("The model has no parameter that requires a gradient. Unfreeze one.")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise OptionError("The model has a lazy module. Call the model once to give it shapes.")
        return job

    def weights(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    @torch.enable_grad()
    def run(self, tile: slice, targets: dict[str, Tensor], is_vectorised: bool) -> None:
        """Writes the gradients of the samples in `tile` into `targets`, a row for each."""
        leaves, spec = pytree.tree_flatten(self.data)
        tensors = [leaf[tile].detach() for leaf in leaves if isinstance(leaf, Tensor)]
        rows, count = Rows(targets), len(tensors[0])
        samples = (count,) if is_vectorised else ()
        views = {
            name: weight.detach().expand((*samples, *weight.shape)).requires_grad_()
            for name, weight in self.weights().items()
        }

        def loss(weights: dict[str, Tensor], sample: list[Tensor]) -> Tensor:
            supply = (tensor.unsqueeze(0) for tensor in sample)
            given = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs, target = pytree.tree_unflatten(given, spec)
            copies = {name: buffer.clone() for name, buffer in self.model.named_buffers()}
            with Layers(self.model, weights, rows if is_vectorised else None, self.algorithm):
                output = torch.func.functional_call(self.model, weights | copies, args, kwargs)
            return _scalar(self.loss_fn(output, target))

        state = Snapshot(self.model)
        try:
            if is_vectorised:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    total = torch.vmap(loss, randomness="different")(views, tensors).sum()
            else:
                total = loss(views, [tensor[0] for tensor in tensors])
            if total.requires_grad:
                grads = torch.autograd.grad(total, [*views.values()], allow_unused=True)
                for name, grad in zip(views, grads, strict=True):
                    if grad is not None:
                        rows.add(name, grad.to_dense())
        finally:
            state.restore()
        rows.finish()


def _batch_size(inputs: Any, targets: Any) -> int:
    sizes = {
        f"{name}{pytree.keystr(path)}": leaf.shape[:1]
        for name, value in (("inputs", inputs), ("targets", targets))
        for path, leaf in pytree.tree_leaves_with_path(value)
        if isinstance(leaf, Tensor)
    }
    if not any(name.startswith("inputs") for name in sizes):
        raise OptionError("`inputs` holds no tensor, so there is no batch to split.")
    if len(set(sizes.values())) > 1 or not all(sizes.values()):
        found = ", ".join(f"{name} has {n[0] if n else 'none'}" for name, n in sizes.items())
        raise OptionError(
            f"Every tensor must have the batch size as its first dimension, but {found}. "
            "Expand one that all samples share."
        )
    return next(iter(sizes.values()))[0]


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.dim():
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise OptionError(
            f"`loss_fn` must return a scalar tensor for one sample, but gave {found}. "
            "Reduce it, with `.sum()` or `.mean()`."
        )
    return loss
