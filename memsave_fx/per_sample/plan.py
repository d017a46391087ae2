"""How many samples go in a tile, found by watching tiles on fake tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from memsave_fx.compat.private import pytree
from memsave_fx.devices.speeds import device_of
from memsave_fx.errors import BudgetError, MemsaveError
from memsave_fx.ir import source
from memsave_fx.ir.budget import SLACK, Budget, unit_hint
from memsave_fx.ir.lru import LRU
from memsave_fx.ir.trace import Trace
from memsave_fx.ir.units import format_bytes
from memsave_fx.per_sample.job import Job
from memsave_fx.runtime import keys
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.probe import measure_workspaces
from memsave_fx.trace.recorder import Recorder

Work = Callable[[Job, int], Callable[[bool], object]]
"""Sets up one tile of so many samples, and returns what runs it, vectorised or not."""

_CPU_ROOM, _GPU_ROOM = 24 * 2**20, 2**30  # what a tile may always take if there is no budget
_plans = WeakIdKeyDictionary()  # by model


class Plan(NamedTuple):
    size: int
    is_vectorised: bool

    def tiles(self, batch: int) -> Iterator[slice]:
        return (slice(at, min(at + self.size, batch)) for at in range(0, batch, self.size))


def plan(job: Job, given: Any, result_bytes: int, work: Work) -> Plan:
    budget = None if given is None else Budget.parse(given)
    plans = _plans.setdefault(job.model, LRU[Plan](32))
    return plans.get((_kind(job), budget, work), lambda: _plan(job, budget, result_bytes, work))


def _kind(job: Job) -> tuple[Any, ...]:
    """All that a plan depends on. A function goes by its code, as a lambda is new at each call."""

    def traits(value: Any) -> Any:
        is_exact = isinstance(value, Tensor | bool | int | str)
        return keys.exact_kind_of(value) if is_exact else type(value)

    leaves, spec = pytree.tree_flatten(job.data)
    loss = getattr(job.loss_fn, "func", job.loss_fn)
    return (
        (spec, *map(traits, (*leaves, *job.model.parameters()))),
        tuple((type(module), module.training) for module in job.model.modules()),
        (getattr(loss, "__code__", type(loss)), job.algorithm, keys.situation()),
    )


def _watch(job: Job, work: Work, size: int, is_vectorised: bool) -> Trace:
    recorder = Recorder(device_of(job.model.parameters()))
    with pretend((job.model, job.loss_fn), job.data) as data:
        run = work(replace(job, data=data), size)
        try:
            with recorder:
                run(is_vectorised)
        except MemsaveError:
            raise
        except Exception as error:
            recorder.step.stopped = source.summary(error) + source.at(source.line_of_error(error))
    return recorder.step


def _plan(job: Job, budget: Budget | None, result_bytes: int, work: Work) -> Plan:
    # With two samples, as a layer may take a shortcut for one.
    obstacle = _watch(job, work, min(2, job.batch), True).stopped

    @cache
    def step(size: int) -> Trace:
        return _watch(job, work, size, obstacle is None)

    def peak(size: int, probed: float) -> int:
        return result_bytes + measure_workspaces([step(size)], probed)[0].peak + SLACK

    if obstacle:
        unseen = " The budget is not enforced." if budget and step(1).stopped else ""
        message = f"memsave takes the samples one by one, as vmap fails: {obstacle}.{unseen}"
        warnings.warn(message, stacklevel=6)
    if budget is None:
        room = _CPU_ROOM if next(job.model.parameters()).is_cpu else _GPU_ROOM
        limit = peak(1, 0) + max(room, result_bytes // 4, peak(1, 0) - result_bytes)
    else:
        whole = peak(1 if obstacle else job.batch, 0) if budget.share is not None else 0
        limit = peak(1, math.inf) if (given := budget.in_bytes(whole)) is None else given
        if (least := peak(1, max(limit, 2**30))) > limit:
            raise BudgetError(
                f"The work does not fit in {format_bytes(limit)}. The smallest budget that it "
                f"fits is {least} bytes ({format_bytes(least)}), one sample at a time."
                + unit_hint(limit),
                least,
            )
    if obstacle:
        return Plan(1, False)
    return Plan(_largest(lambda size: peak(size, limit - result_bytes), limit, job.batch), True)


def _largest(peak: Callable[[int], int], limit: int, batch: int) -> int:
    """A size that fits, and is near the largest that does. The peak is about linear in it."""
    slope = max(1, peak(min(2, batch)) - peak(1))
    size = min(batch, 1 + max(0, limit - peak(1)) // slope)
    while True:
        size = math.ceil(batch / math.ceil(batch / size))  # as many tiles, but even ones
        if size == 1 or max(peak(size), peak(batch % size or 1)) <= limit:
            return size
        slope = max(1, (peak(size) - peak(1)) // (size - 1))
        size = min(size - 1, 1 + max(0, limit - peak(1)) // slope)
