"""`per_sample_grads` and `per_sample_stats`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import features
from memsave_fx.errors import BudgetError, OptionError
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine.updater import check_clip
from memsave_fx.per_sample.job import Job
from memsave_fx.per_sample.plan import Plan, plan
from memsave_fx.per_sample.stats import Stats, Tally
from memsave_fx.ways.rewrite import original


def per_sample_grads(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    inputs: Any,
    targets: Any,
    *,
    budget: Any = None,
    algorithm: str = "auto",
) -> dict[str, Tensor]:
    """For each trainable parameter, by name, a tensor of shape `(batch, *parameter.shape)`.

    Row `i` is the gradient of `loss_fn(model(inputs[i:i+1]), targets[i:i+1])`. Neither the model
    nor any `.grad` is changed.

    Args:
        inputs: A tensor, a tuple of positional arguments, or a dict of keyword arguments.
        budget: A bound on the peak, the result included.
        algorithm: For convolutions: `"unfold"`, `"grouped"`, or `"auto"` to choose for each.
    """
    features.check(has_limit=budget is not None)
    job = Job.of(original(model), loss_fn, inputs, targets, algorithm)
    weights = job.weights()
    size = job.batch * sum(weight.nbytes for weight in weights.values())
    try:
        chosen = plan(job, budget, size, _fill_rows) if job.batch else Plan(1, True)
    except BudgetError as error:
        raise BudgetError(
            f"{error} The result alone is {format_bytes(size)}. If norms, means, variances or a "
            "clipped sum will do, per_sample_stats needs no room for it.",
            error.minimum,
        ) from None
    result = {name: w.new_empty(job.batch, *w.shape) for name, w in weights.items()}
    for tile in chosen.tiles(job.batch):
        job.run(tile, {name: rows[tile] for name, rows in result.items()}, chosen.is_vectorised)
    return result


def _fill_rows(job: Job, count: int) -> Callable[[bool], None]:
    rows = {name: w.new_empty(count, *w.shape) for name, w in job.weights().items()}
    return lambda is_vectorised: job.run(slice(count), rows, is_vectorised)


def per_sample_stats(
    model: nn.Module,
    loss_fn: Callable[[Any, Any], Tensor],
    inputs: Any,
    targets: Any,
    *,
    clip: float | None = None,
    budget: Any = None,
    algorithm: str = "auto",
) -> Stats:
    """The norms, mean and variance of what `per_sample_grads` gives, without holding it all.

    Args:
        clip: If given, `.clipped_sum` sums the gradients, each scaled down to at most this norm.
    """
    check_clip(clip)
    features.check(has_limit=budget is not None)
    job = Job.of(original(model), loss_fn, inputs, targets, algorithm)
    if not job.batch:
        raise OptionError("The batch is empty, so it has no mean. Pass at least one sample.")
    tally = _tally_rows if clip is None else _tally_and_clip_rows
    return _tally(job, clip, plan(job, budget, 0, tally), job.batch)


@torch.no_grad()
def _tally(job: Job, clip: float | None, chosen: Plan, count: int) -> Stats:
    tally = Tally(job.weights(), job.batch, chosen.size, clip)
    for tile in chosen.tiles(count):
        job.run(tile, tally.rows(tile), chosen.is_vectorised)
        tally.add(tile)
    return tally.result()


def _tally_rows(job: Job, count: int, clip: float | None = None) -> Callable[[bool], object]:
    return lambda is_vectorised: _tally(job, clip, Plan(count, is_vectorised), count)


_tally_and_clip_rows = partial(_tally_rows, clip=1.0)  # one object, as plans are found by it
