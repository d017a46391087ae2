"""An optimizer, one weight at a time."""

from __future__ import annotations

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from memsave_fx.compat import modes, private
from memsave_fx.ops.tensors import is_plain, tensors_in
from memsave_fx.runtime.shelf import Shelf

_SEPARATE = """
    ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax Muon NAdam RAdam RMSprop Rprop SGD SparseAdam
"""
_TEMPORARIES = {"SGD": 2, "AdamW": 2, "Adam": 3}  # of the size of the weight, in one update
_MOST_TEMPORARIES = 4
_UNKNOWN_STATE = 2.0  # as a multiple of the weights
_SMALL = 4096  # bytes. State of this size, such as a count of steps, stays where it is.


def weights_of(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """Those that are trained, each with its group."""
    groups = optimizer.param_groups
    return {weight: group for group in groups for weight in group["params"] if weight.requires_grad}


def why_inseparable(optimizer: Optimizer) -> str | None:
    """Why its weights cannot be updated one by one."""
    step = inspect.unwrap(type(optimizer).step)
    name = step.__qualname__.partition(".")[0]
    if not step.__module__.startswith("torch.optim.") or name not in _SEPARATE.split():
        return f"{type(optimizer).__name__} is not known to treat each weight by itself"
    if private.has_step_pre_hooks(optimizer):
        return "a hook before the optimizer's step may read all the gradients"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    if not all(map(is_plain, weights_of(optimizer))):
        return "some weights are sharded, or are no plain tensors"
    return None


def temporaries(optimizer: Optimizer) -> int:
    return _TEMPORARIES.get(type(optimizer).__name__, _MOST_TEMPORARIES)


def update(optimizer: Optimizer, weight: Tensor, group: dict[str, Any], state: Any = None) -> None:
    """The optimizer's own code, on one weight and without the hooks."""
    twin = object.__new__(type(optimizer))
    alone: dict[str, Any] = {"params": [weight]}
    if group.get("foreach", False) is None and not group.get("fused"):
        alone["foreach"] = False
    state = optimizer.state if state is None else state
    vars(twin).update(vars(optimizer), param_groups=[group | alone], state=state)
    with torch.no_grad(), modes.no_autocast():
        inspect.unwrap(type(optimizer).step)(twin)


def state_share(optimizer: Optimizer, group: dict[str, Any]) -> float:
    """The state that a weight in `group` will get, as a multiple of its size."""
    if why_inseparable(optimizer):
        return _UNKNOWN_STATE
    weight, state = torch.ones(64, 64, device="cpu"), defaultdict[Tensor, Any](dict)
    weight.grad = torch.ones_like(weight)
    plain = {name: False for name in ("fused", "capturable", "foreach") if name in group}
    try:
        update(optimizer, weight, group | plain, state)
    except (RuntimeError, KeyError):  # it wants a sparse gradient, or makes its state beforehand
        return _UNKNOWN_STATE
    return sum(tensor.nbytes for tensor in tensors_in(state[weight])) / weight.nbytes


def _large(state: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: v for name, v in state.items() if isinstance(v, Tensor) and is_plain(v)}
    return {name: tensor for name, tensor in tensors.items() if tensor.nbytes > _SMALL}


def shelve_state(shelf: Shelf, state: dict[str, Any], weight: Tensor) -> None:
    """It stays among the optimizer's own, so `state_dict()` needs no help."""
    for name, tensor in _large(state).items():
        state[name] = shelf.put(tensor, tensor if shelf.holds(tensor, weight.device) else None)


def update_from_shelf(optimizer: Optimizer, weight: Tensor, group: Any, shelf: Shelf) -> None:
    state = optimizer.state[weight]
    places = {name: t for name, t in _large(state).items() if shelf.holds(t, weight.device)}
    state.update({name: place.to(weight.device) for name, place in places.items()})
    update(optimizer, weight, group)
    for name, tensor in _large(state).items():
        state[name] = shelf.put(tensor, places.get(name))
    if not state:
        del optimizer.state[weight]
