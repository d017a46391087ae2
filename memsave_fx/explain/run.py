"""A whole run: the step, with the weights, the optimizer and the overhead round it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from memsave_fx.compat import private
from memsave_fx.devices import memory
from memsave_fx.devices.speeds import card_that_holds
from memsave_fx.errors import OptionError
from memsave_fx.explain.costs import Cost, Extrapolated, Planned
from memsave_fx.explain.fit import Fit, Totals
from memsave_fx.ir.tensors import is_weight
from memsave_fx.ir.units import format_bytes
from memsave_fx.machine import weights as each
from memsave_fx.machine.limit import STARTUP
from memsave_fx.machine.state_size import GUESS, state_share
from memsave_fx.machine.streaming import window_for

Step = Planned | Extrapolated
_CONTEXT = 2**29  # of a GPU
_MALLOC_WASTE = 0.3  # of the blocks in its heap: what the C library holds on to once freed
_SCALE_BITS = {4: 0.5, 8: 0.05}  # for each quantised weight
_ADAPTERS = 0.01  # of the weights: about what LoRA adds, with its gradients and state
_EARLY = "update each weight during backward"
_MOST_SAMPLES = 2**30


def optimizer_named(name: Any) -> Optimizer:
    """An optimizer as it is; or one of that name or class, on a stand-in for the weights."""
    if isinstance(name, Optimizer):
        return name
    kinds = {n.lower(): k for n, k in vars(torch.optim).items() if isinstance(k, type)}
    del kinds["optimizer"]
    text = str(getattr(name, "__name__", name)).strip().lower().removeprefix("torch.optim.")
    word, _, variant = text.replace("_", "-").replace("+", "-").partition("-")
    if word not in kinds or variant not in ("", "torch", "momentum" if word == "sgd" else ""):
        raise OptionError(
            f"Unknown optimizer: {name!r}. The known ones are: sgd-momentum, {', '.join(kinds)}."
        )
    settings = {"momentum": 0.9} if variant == "momentum" else {}
    return kinds[word]([torch.zeros(2, 2, device="cpu")], **settings)


def frozen_products(model: nn.Module) -> list[Tensor]:
    """The weights that quantising shrinks: those of frozen linear layers, but for the head."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    layers = (m for m in model.modules() if isinstance(m, nn.Linear) and m is not head)
    return [layer.weight for layer in layers if not layer.weight.requires_grad]


class Sizes(NamedTuple):
    batch: int
    context: int | None  # None unless the inputs are rows of tokens

    @classmethod
    def of(cls, inputs: Sequence[Tensor]) -> Sizes:
        first = next((tensor for tensor in inputs if tensor.dim()), None)
        if first is None:
            return cls(1, None)
        is_tokens = first.dim() == 2 and first.dtype in (torch.int32, torch.int64)
        return cls(len(first), first.shape[1] if is_tokens else None)


@dataclass(frozen=True)
class Run:
    weights: int
    gradients: int
    largest: int  # of the gradients
    state: int
    scratch: int  # for the update of one weight
    is_separable: bool
    offloads: bool
    is_gpu: bool
    baseline: int  # the process or the context, without the model
    streamed: int  # by how much the weights shrink if the frozen ones stream
    is_quantised: bool

    @classmethod
    def of(
        cls,
        tensors: Sequence[Tensor],
        quantised: Sequence[Tensor],
        bits: int | None,
        optimizer: Optimizer,
        is_gpu: bool,
        offloads: bool,
        needs_all: bool = False,
    ) -> Run:
        """`tensors` are the weights and the buffers. Of them, `quantised` take `bits` each.

        With `needs_all`, as for clipping, gradients can leave early only by being offloaded.
        """
        frozen = {t: t.nbytes for t in tensors if is_weight(t) and not t.requires_grad}
        size, trained = _bytes(tensors), [t for t in tensors if t.requires_grad]
        if bits and quantised:
            small = {w: int(w.numel() * (bits + _SCALE_BITS[bits]) / 8) for w in quantised}
            frozen |= small
            size += sum(small.values()) - _bytes(quantised)
            size += max(weight.nbytes for weight in quantised)  # one is whole while it is used
        largest = max((weight.nbytes for weight in trained), default=0)
        real = [t for t in tensors if t.is_cpu and not private.is_fake(t)]
        host = memory.memory_of(torch.device("cpu"))
        return cls(
            size,
            _bytes(trained),
            largest,
            _state_bytes(optimizer, trained),
            2 * largest if is_gpu else each.scratch(optimizer, trained),
            not each.why_inseparable(optimizer) and (offloads or not needs_all),
            offloads,
            is_gpu,
            _CONTEXT if is_gpu else max(0, host.held() - _bytes(real)),
            max(0, sum(frozen.values()) - window_for(max(frozen.values(), default=0))),
            bool(bits) or any(not w.is_floating_point() and w.dim() > 1 for w in frozen),
        )

    def streaming(self) -> Run:
        """With the frozen weights out of memory, if there is a place for them."""
        return replace(self, weights=self.weights - self.streamed * self.offloads, streamed=0)

    def eager(self, cost: Cost) -> Totals:
        # On a GPU an optimizer works on all the weights at once.
        update = self.gradients if self.is_gpu else 2 * self.largest
        peak = max(cost.peak, self.gradients + update)
        waste = memory.Gpu.allowance(peak) if self.is_gpu else _heap_waste(cost, peak)
        activations, overhead = peak - self.gradients, self.baseline + waste
        return Totals(self.weights, self.gradients, self.state, activations, overhead)

    def overhead(self, peak: int) -> int:
        allowance = memory.Gpu.allowance(peak) if self.is_gpu else memory.Host().allowance(peak)
        return self.baseline + allowance + STARTUP

    def ways(self) -> Iterator[tuple[int, int | None, tuple[str, ...]]]:
        """For each order of updating: the bytes of state in memory; the bytes of gradients, or None
        if all are kept; and its description."""
        yield self.state, None, ()
        if self.is_separable:
            early = self.largest + self.scratch
            yield self.state, min(early, self.gradients), (_EARLY,)
            if self.offloads and self.state:
                yield 0, early + 2 * self.largest, (_EARLY, "offload the optimizer's state")

    def lean(self, cost: Cost, state: int, early: int | None) -> Totals:
        if early is None:
            update = self.gradients + self.scratch
            gradients, activations = self.gradients, max(cost.peak, update) - self.gradients
        else:
            gradients, activations = early, cost.activations
        overhead = self.overhead(gradients + activations)
        return Totals(self.weights, gradients, state, activations, overhead)

    def least(self, step: Step, scale: float = 1) -> Totals:
        """With the activations at `scale` times their size."""
        cost = _scaled(step.leanest, scale, self.gradients)
        totals = (self.streaming().lean(cost, *way[:2]) for way in self.ways())
        return min(totals, key=lambda each: each.total)


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state_bytes(optimizer: Optimizer, trained: Sequence[Tensor]) -> int:
    if isinstance(optimizer, torch.optim.LBFGS):  # two vectors for each step of its history
        return (2 * optimizer.param_groups[0]["history_size"] + 2) * _bytes(trained)
    likes, group = {weight.dtype: weight for weight in trained}, optimizer.param_groups[0]
    shares = {dtype: state_share(optimizer, group, like) for dtype, like in likes.items()}
    return int(sum(w.nbytes * (GUESS if (s := shares[w.dtype]) is None else s) for w in trained))


def _heap_waste(cost: Cost, peak: int) -> int:
    return int(_MALLOC_WASTE * cost.heap_share * peak)


def _scaled(cost: Cost, scale: float, gradients: int) -> Cost:
    activations = int(cost.activations * scale)
    peak = max(gradients, activations, cost.peak + activations - cost.activations)
    return cost._replace(peak=peak, activations=activations)


def _quickest(run: Run, step: Step, limit: int | None) -> tuple[Totals, Cost, tuple[str, ...]]:
    """The way that fits `limit`, or else the leanest, with its description."""
    cost, means = step.default, tuple[str, ...]()
    totals = run.lean(cost, run.state, None)
    if limit is not None and totals.total > limit:
        if (streaming := run.streaming()).weights < run.weights:
            totals, cost, means = _quickest(streaming, step, limit)
            return totals, cost, ("stream the frozen weights", *means)
        found, ways = [], list(run.ways())
        for state, early, words in ways:
            room = limit - run.weights - state
            room -= run.overhead(max(0, room - run.overhead(0)))
            is_hopeless = room <= (run.gradients if early is None else early)
            if is_hopeless and words != ways[-1][2]:
                continue
            cost = step.within(room, room) if early is None else step.within(room - early, 2**62)
            found.append((run.lean(cost, state, early), cost, words))
            if found[-1][0].total <= limit and cost == step.default:
                break
        fitting = [way for way in found if way[0].total <= limit]
        totals, cost, means = min(
            fitting, key=lambda way: (len(way[2]) > 1, way[1].time), default=found[-1]
        )
        if cost != step.default:
            means += ("recompute more than the cheap ops",)
    return totals, cost, means


def judge(
    run: Run, step: Step, sizes: Sizes, limit: int | None, place: str, is_absent: bool
) -> Fit:
    """On the quickest way that fits `limit`."""
    totals, cost, means = _quickest(run, step, limit)
    if not run.is_gpu:  # freed pages are given back only as the limit nears
        waste = _heap_waste(cost, totals.gradients + totals.activations)
        waste = waste if limit is None else max(0, min(waste, limit - totals.total))
        totals = replace(totals, overhead=totals.overhead + waste)

    def most(size: int | None) -> dict[str, int]:
        """How far a size of the inputs can grow, with activations in proportion to it."""
        if limit is None or size is None:
            return {}
        peaks: dict[str, Callable[[int], int]] = {
            "eager": lambda n: run.eager(_scaled(step.eager, n / size, run.gradients)).total,
            "memsave": lambda n: run.least(step, n / size).total,
        }
        return {name: largest_batch(peak, limit, size) for name, peak in peaks.items()}

    largest, remedies = most(batch := sizes.batch), tuple[str, ...]()
    if limit is not None and not largest["memsave"]:
        remedies = (*_remedies(run, step, 1 / batch, limit),)
    eager, extra = run.eager(step.eager), cost.time / max(step.eager.time, 1) - 1
    figures = eager, totals, extra, means, largest, remedies, most(sizes.context)
    return Fit(limit, place, is_absent, batch, *figures)


def largest_batch(peak_at: Callable[[int], int], limit: int, start: int) -> int:
    """A size whose peak is within `limit` while that of the next is not; 0 if none is.

    It takes few trials, as each one may take a whole plan.
    """
    fits, fails = 0, _MOST_SAMPLES + 1
    batch, trials = start, list[tuple[int, int]]()
    while fails - fits > 1:
        trials.append((batch, peak := peak_at(batch)))
        fits, fails = (batch, fails) if peak <= limit else (fits, batch)
        # The peak is nearly a straight line. Where it is not, every third trial halves the range.
        other, other_peak = trials[-2] if len(trials) > 1 else (0, 0)
        slope = (peak - other_peak) / (batch - other)
        if slope > 0 and (len(trials) < 6 or len(trials) % 3):
            batch += int((limit - peak) // slope)
        else:
            batch = min((fits + fails) // 2, 8 * max(fits, 1))
        batch = max(fits + 1, min(fails - 1, batch))
    return fits


def _remedies(run: Run, step: Step, scale: float, limit: int) -> Iterator[str]:
    """Sentences that say what would make a batch of one fit."""
    adapted = replace(run, gradients=0, largest=0, scratch=0, state=int(_ADAPTERS * run.weights))
    others = {
        "Offloading the optimizer's state and any frozen weights": replace(run, offloads=True),
        "Training adapters alone, as with LoRA": adapted,
    }
    if not run.is_quantised:
        small = replace(adapted, weights=int(0.3 * run.weights), streamed=0)
        others["Adapters on weights of 4 bits"] = small
    for words, other in others.items():
        if (total := other.least(step, scale).total) <= limit:
            yield f"{words}: about {format_bytes(total)}."
    if share := largest_batch(lambda part: run.least(step, scale * part / 100).total, limit, 100):
        yield f"Inputs of about {share}% of this size."
    least = run.least(step, scale).total
    card = card_that_holds(least) if run.is_gpu else None
    yield f"{format_bytes(least)} of memory" + (f", as on one {card}." if card else ".")
