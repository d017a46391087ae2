"""An optimizer, one weight at a time."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils import serialization

from memsave_fx.compat import modes, private
from memsave_fx.compat.frames import package_of
from memsave_fx.devices.pages import MappedFiles, Span
from memsave_fx.ir.tensors import is_plain, tensors_in
from memsave_fx.machine.offload import OffloadStore

_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_SEPARATE = f"{_ELEMENTWISE} Adafactor Muon SparseAdam"
_TORCHS_PACKAGES = ("torch", "typing_extensions", "warnings")  # the last two for `deprecated`
_PIECE, _VECTOR = 2**18, 64  # in elements
_GRAIN = 2**15  # the fewest elements that torch gives a thread
_TEMPORARIES = {"SGD": 2, "AdamW": 2, "Adam": 3}  # of the size of the weight, in one update
_MOST_TEMPORARIES = 4
_UNKNOWN_STATE = 2.0  # as a multiple of the weights
_SMALL = 4096  # bytes. State of this size, such as a count of steps, stays where it is.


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
    """Whether it is of a class in `_SEPARATE`, and no method but `__init__` is anyone else's."""
    kinds = type(optimizer).__mro__
    known = (getattr(torch.optim, name, None) for name in _SEPARATE.split())
    members = (item for kind in kinds for item in vars(kind).items() if item[0] != "__init__")
    methods = (member for _, member in members if inspect.isfunction(member))
    return any(kind in kinds for kind in known) and all(map(_is_torchs_code, methods))


def _is_replaced(optimizer: Optimizer, name: str) -> bool:
    """A scheduler wraps `step` on the instance, but only to count its calls."""
    own = vars(optimizer)[name]
    if not callable(getattr(type(optimizer), name, None)):
        return False
    method = getattr(type(optimizer), name)
    return not (_is_torchs_code(own) and inspect.unwrap(own) is inspect.unwrap(method))


def _is_torchs_code(function: Any) -> bool:
    """With all that it wraps. `functools.wraps` copies a function's names, not its globals."""
    if package_of(getattr(function, "__globals__", {})) not in _TORCHS_PACKAGES:
        return False
    return not hasattr(function, "__wrapped__") or _is_torchs_code(function.__wrapped__)


def scratch(optimizer: Optimizer, weights: Iterable[Tensor]) -> int:
    """The most bytes of temporaries in the update of one of `weights`."""
    sizes = (_piece_size(optimizer, weight) * weight.element_size() for weight in weights)
    return max(sizes, default=0) * _TEMPORARIES.get(type(optimizer).__name__, _MOST_TEMPORARIES)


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
        _update_whole(optimizer, weight, group, state)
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
        _update_whole(optimizer, piece, group, states)
        for name, value in states.get(piece, {}).items():
            if not isinstance(value, Tensor) or not value.dim():
                whole[name] = value
            elif value is not given.get(name):
                if name not in whole:
                    whole[name] = value.new_empty(weight.shape)
                part(whole[name]).copy_(value)
    if whole:
        state[weight].update(whole)


def _update_whole(optimizer: Optimizer, weight: Tensor, group: dict[str, Any], state: Any) -> None:
    """The optimizer's own code, on one weight and without the hooks."""
    twin = object.__new__(type(optimizer))
    alone: dict[str, Any] = {"params": [weight]}
    if group.get("foreach", False) is None and not group.get("fused"):
        alone["foreach"] = False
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
        _update_whole(optimizer, weight, group | plain, state)
    except (RuntimeError, KeyError):  # it wants a sparse gradient, or makes its state beforehand
        return _UNKNOWN_STATE
    return sum(t.nbytes for t in tensors_in(state[weight]) if t.dim()) / weight.nbytes


def _large(state: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: v for name, v in state.items() if isinstance(v, Tensor) and is_plain(v)}
    return {name: tensor for name, tensor in tensors.items() if tensor.nbytes > _SMALL}


def offload_state(store: OffloadStore, state: dict[str, Any], weight: Tensor) -> None:
    """The offloaded tensors stay in the optimizer's `state`, so `state_dict()` works as usual."""
    for name, tensor in _large(state).items():
        state[name] = store.put(tensor, tensor if store.holds(tensor, weight.device) else None)


@contextlib.contextmanager
def loading_offloaded(optimizer: Optimizer, store: OffloadStore) -> Iterator[None]:
    """For a `load_state_dict`, which would put all the state on its weights' device at once.

    It gets an empty tensor for each large one, and so tells the dtype that it would have made.
    """
    large: dict[Tensor, dict[str, Tensor]] = {}

    def hold_back(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
        numbers = (number for group in given["param_groups"] for number in group["params"])
        states = dict(given["state"])
        for number, weight in zip(numbers, listed_weights(optimizer), strict=False):
            if found := _large(states.get(number, {})):
                large[weight] = found
                states[number] = states[number] | {n: t.new_empty(0) for n, t in found.items()}
        return given | {"state": states}

    def offload(_: Optimizer) -> None:
        files, store.has_state = MappedFiles(), True
        for weight, state in optimizer.state.items():
            # Nothing may stay mapped from the checkpoint, which the trainer may overwrite.
            state.update(private.pytree.tree_map_only(Tensor, Tensor.clone, state))
            for name, tensor in large.get(weight, {}).items():
                state[name] = store.put(tensor.to(state[name].dtype))
                if files.has(storage := tensor.untyped_storage()):
                    Span.of(storage).release()
        store.settle()

    with (
        optimizer.register_load_state_dict_pre_hook(hold_back),
        optimizer.register_load_state_dict_post_hook(offload),
        serialization.config.patch({"load.mmap": True}),  # type: ignore[attr-defined]
    ):
        yield


def fetch_state(store: OffloadStore, state: dict[str, Any], weight: Tensor) -> None:
    """To the device of `weight`. State in a mapped file can be used where it is."""
    away = {name: t for name, t in _large(state).items() if t.device != weight.device}
    state.update({name: store.fetch(place, weight.device) for name, place in away.items()})


def update_offloaded(optimizer: Optimizer, weight: Tensor, group: Any, store: OffloadStore) -> None:
    state = optimizer.state[weight]
    places = {name: t for name, t in _large(state).items() if store.holds(t, weight.device)}
    fetch_state(store, state, weight)
    for place in places.values():
        store.open(place)
    update(optimizer, weight, group)
    for name, tensor in _large(state).items():
        state[name] = store.put(tensor, places.get(name))
    if not state:
        del optimizer.state[weight]
