"""An optimizer, one weight at a time."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from memsave_fx.compat import modes, private
from memsave_fx.compat.frames import homes_of
from memsave_fx.ir.tensors import is_plain, tensors_in

_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_SEPARATE = f"{_ELEMENTWISE} Adafactor Muon SparseAdam"
TORCHS_PACKAGES = {"torch", "typing_extensions", "warnings"}  # the last two for `deprecated`
_PIECE, _VECTOR = 2**18, 64  # in elements
_GRAIN = 2**15  # the fewest elements that torch gives a thread
_TEMPORARIES = {"SGD": 2, "AdamW": 2, "Adam": 3}  # of the size of the weight, in one update
_MOST_TEMPORARIES = 4


def listed_weights(optimizer: Optimizer) -> list[Tensor]:
    """All of them, and one that is listed twice comes twice."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def weights_of(optimizer: Optimizer) -> dict[Tensor, dict[str, Any]]:
    """Those that a step may change, each with its group. A frozen one may still have a gradient."""
    pairs = ((weight, group) for group in optimizer.param_groups for weight in group["params"])
    made = ((weight, group) for weight, group in pairs if not is_lazy(weight))
    return {w: group for w, group in made if w.requires_grad or w.grad is not None}


def why_inseparable(optimizer: Optimizer) -> str | None:
    """Why its weights cannot be updated one by one."""
    if not _is_torchs_own(optimizer):
        return f"{type(optimizer).__name__} is not known to treat each weight by itself"
    if any(_is_replaced(optimizer, name) for name in vars(optimizer)):
        return "a method of the optimizer is wrapped, and may read all the gradients"
    if private.has_step_hooks(optimizer):
        return "a hook on the optimizer's step may read all the gradients"
    if any(group.get("differentiable") for group in optimizer.param_groups):
        return "the optimizer is differentiable"
    listed = listed_weights(optimizer)
    if len(set(listed)) < len(listed):
        return "the optimizer lists a weight twice"
    if not all(is_plain(w) and not w.is_complex() for w in weights_of(optimizer)):
        return "some weights are sharded, complex, or no plain tensors"
    return None


def _is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether it is of a class in `_SEPARATE`, and runs nobody else's code."""
    known = (getattr(torch.optim, name, None) for name in _SEPARATE.split())
    is_known = any(kind in type(optimizer).__mro__ for kind in known)
    return is_known and homes_of_methods(optimizer) <= TORCHS_PACKAGES


def homes_of_methods(optimizer: Optimizer) -> set[str]:
    """The packages of all its methods but `__init__`."""
    members = (item for kind in type(optimizer).__mro__ for item in vars(kind).items())
    methods = (m for name, m in members if name != "__init__" and inspect.isfunction(m))
    return set().union(*map(homes_of, methods))


def _is_replaced(optimizer: Optimizer, name: str) -> bool:
    """A scheduler wraps `step` on the instance, but only to count its calls."""
    own = vars(optimizer)[name]
    if not callable(getattr(type(optimizer), name, None)):
        return False
    method = getattr(type(optimizer), name)
    return not (homes_of(own) <= TORCHS_PACKAGES and inspect.unwrap(own) is inspect.unwrap(method))


def scratch(optimizer: Optimizer, weights: Iterable[Tensor]) -> int:
    """The most bytes of temporaries in the update of one of `weights`."""
    sizes = (_piece_size(optimizer, weight) * weight.element_size() for weight in weights)
    return max(sizes, default=0) * _temporaries(optimizer)


def own_scratch(optimizer: Optimizer, weights: Mapping[Tensor, dict[str, Any]]) -> int:
    """Like `scratch`, for the optimizer's own `step`, which may take many weights at once."""
    together = largest = 0
    for weight, group in weights.items():
        if group.get("fused"):
            continue
        if group.get("foreach") or (group.get("foreach") is None and not weight.is_cpu):
            together += weight.nbytes
        largest = max(largest, weight.nbytes)
    return max(together, largest) * _temporaries(optimizer)


def _temporaries(optimizer: Optimizer) -> int:
    return _TEMPORARIES.get(type(optimizer).__name__, _MOST_TEMPORARIES)


def _piece_size(optimizer: Optimizer, weight: Tensor) -> int:
    """A large weight is updated in pieces, if that gives the same bits. On a CPU the last elements
    of each thread's share may round otherwise, unless they fill whole vectors."""
    unit = _VECTOR * torch.get_num_threads()
    size = max(_PIECE, _GRAIN * torch.get_num_threads()) // unit * unit
    is_elementwise = type(optimizer).__name__ in _ELEMENTWISE.split()
    is_even = weight.is_cpu and weight.is_contiguous() and not weight.numel() % unit
    is_worth_it = weight.numel() >= 2 * size
    return 2 * size if is_elementwise and is_even and is_worth_it else weight.numel()


def update(optimizer: Optimizer, weight: Tensor, group: dict[str, Any]) -> None:
    grad, state = weight.grad, optimizer.state
    size, own = _piece_size(optimizer, weight) // 2, state.get(weight, {})
    tensors = [grad, *(t for t in tensors_in(own) if t.dim())]
    is_plain_run = all(t is not None and is_plain(t) and t.is_contiguous() for t in tensors)
    if 2 * size >= weight.numel() - 1 or not is_plain_run or group.get("fused") or grad is None:
        update_whole(optimizer, weight, group, state)
        return
    starts = range(0, weight.numel() - size + 1, size)
    before, whole = dict(own), dict(own)
    for start, stop in pairwise((*starts, weight.numel())):  # the last takes what is left over

        def part(value: Any, start: int = start, stop: int = stop) -> Any:
            is_full = isinstance(value, Tensor) and value.dim()
            return value.detach().view(-1)[start:stop] if is_full else copy.deepcopy(value)

        (piece := part(weight)).grad = part(grad)
        given = {name: part(value) for name, value in before.items()}
        states = defaultdict[Tensor, Any](dict, {piece: dict(given)} if given else {})
        update_whole(optimizer, piece, group, states)
        for name, value in states.get(piece, {}).items():
            if not isinstance(value, Tensor) or not value.dim():
                whole[name] = value
            elif value is not given.get(name):
                if name not in whole:
                    whole[name] = value.new_empty(weight.shape)
                part(whole[name]).copy_(value)
    if whole:
        state[weight].update(whole)


def update_whole(optimizer: Optimizer, weight: Tensor, group: dict[str, Any], state: Any) -> None:
    """The optimizer's own code, on one weight and without the hooks."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[group | {"params": [weight]}], state=state)
    with torch.no_grad(), modes.no_autocast():
        inspect.unwrap(type(optimizer).step)(twin)
