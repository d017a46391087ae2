"""How much state an optimizer has yet to make. What it has made counts as held, and so not here."""

from __future__ import annotations

import copy
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from memsave_fx.compat import private
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.machine import weights as each
from memsave_fx.machine.streaming import parts_of

GUESS = 2.0  # times the weights, as Adam needs
# These, like torch's own, change only their weights and their state, so a twin can be tried.
_PACKAGES = each.TORCHS_PACKAGES | {"bitsandbytes", "timm", "torchao", "transformers"}
_TRIED = {"Optimizer8bit", "Adam8bit", "AdamW8bit", "Adam4bit", "AdamW4bit"}
_TRIED |= {"Adafactor", "Adan", "Lamb", "Lars", "Lion"}
_TRIAL_SHAPE = 256, 256  # large enough for its state to be quantised, and too small to be paged


class Coming(NamedTuple):
    nbytes: int = 0
    is_guess: bool = False


def state_share(optimizer: Optimizer, group: dict[str, Any], like: Tensor) -> float | None:
    """The state of a weight in `group`, as a multiple of its size. None if it cannot be told.

    A twin of the optimizer takes a step on one small weight, of the dtype and device of `like`.
    """
    homes, kinds = each.homes_of_methods(optimizer), type(optimizer).__mro__
    is_foreign = not homes <= each.TORCHS_PACKAGES
    if is_foreign and not (homes <= _PACKAGES and any(k.__name__ in _TRIED for k in kinds)):
        return None
    is_real = not (like.is_meta or private.is_fake(like))
    device = like.device if is_foreign and is_real else torch.device("cpu")
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):  # whose step would be a real one
            return None
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    plain = {
        name: False
        for name in ("fused", "capturable", "foreach", "differentiable")
        if name in group
    }
    rates = {name: value.cpu() for name, value in group.items() if isinstance(value, Tensor)}
    state = defaultdict[Tensor, Any](dict)
    with (
        private.no_dispatch_modes(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.compiler.set_stance("force_eager"),
    ):
        weight = torch.nn.Parameter(torch.ones(_TRIAL_SHAPE, dtype=like.dtype, device=device))
        weight.grad = torch.ones_like(weight)
        try:
            each.update_whole(
                twin, weight, copy.deepcopy(group | {"params": []} | rates) | plain, state
            )
        except Exception:  # it wants a sparse gradient or a closure, or makes its state beforehand
            return None
    return _state_bytes(state[weight]) / weight.nbytes


def _state_bytes(state: Any) -> int:
    return sum(part.nbytes for part in parts_of(t for t in tensors_in(state) if t.dim()))


def local_bytes(weight: Tensor) -> int:
    return getattr(weight, "to_local", weight.detach)().nbytes


class StateMeter:
    """For one optimizer, which it does not keep alive."""

    def __init__(self) -> None:
        self._shares: dict[Hashable, float | None] = {}

    def coming(self, optimizer: Optimizer, weights: Mapping[Tensor, dict[str, Any]]) -> Coming:
        """For `weights`, each with its group."""
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner  # as Accelerate and Lightning wrap it
        nbytes, is_guess = 0.0, False
        for weight, group in weights.items():
            if weight in optimizer.state:
                continue
            if (key := (id(group), weight.dtype)) not in self._shares:
                self._shares[key] = state_share(optimizer, group, weight)
            if (share := self._shares[key]) is None:
                share = _share_so_far(optimizer)
                is_guess = True
            nbytes += share * local_bytes(weight)
        return Coming(math.ceil(nbytes), is_guess)


def _share_so_far(optimizer: Optimizer) -> float:
    """That of the first weight which has state, or else a guess."""
    made = ((key, state) for key, state in optimizer.state.items() if isinstance(key, Tensor))
    return next((_state_bytes(state) / max(1, local_bytes(w)) for w, state in made), GUESS)


class UnseenState:
    """For a step that is not given its optimizer. It looks for one among the live objects."""

    def __init__(self) -> None:
        self.has_come = False
        self._meters: weakref.WeakKeyDictionary[Optimizer, StateMeter] | None = None
        self._marks: list[int] | None = None  # that change with the first update

    def coming(self, weights: Sequence[Tensor], has_run: bool) -> int:
        if self.has_come:
            return 0
        if self._meters is None:
            found = _optimizers_of(weights)
            self._meters = weakref.WeakKeyDictionary({own: StateMeter() for own in found})
        # A fused update moves no version, but it makes state, and then the gradients are cleared.
        marks = [*map(private.version, weights), *(len(own.state) for own in self._meters)]
        self._marks = self._marks or marks
        is_cleared = has_run and all(weight.grad is None for weight in weights)
        self.has_come = marks != self._marks or (is_cleared and not self._meters)
        if self.has_come:
            return 0
        if not self._meters:
            return int(GUESS * sum(map(local_bytes, weights)))
        meters = self._meters.items()
        return sum(meter.coming(own, each.weights_of(own)).nbytes for own, meter in meters)


def _optimizers_of(weights: Sequence[Tensor]) -> list[Optimizer]:
    """A wrapper has no groups of its own, so only the innermost counts."""
    wanted = set(map(id, weights))
    alive = (item for item in gc.get_objects() if issubclass(type(item), Optimizer))
    whole = (own for own in alive if "param_groups" in vars(own) and "optimizer" not in vars(own))
    return [own for own in whole if not wanted.isdisjoint(map(id, each.listed_weights(own)))]
