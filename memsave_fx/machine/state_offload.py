"""An optimizer's state in the offload store."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from memsave_fx.compat import private
from memsave_fx.devices.pages import MappedFiles, Span
from memsave_fx.ir.tensors import is_plain
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.weights import listed_weights, update

_SMALL = 4096  # bytes. State of this size, such as a count of steps, stays where it is.


def _large(state: dict[str, Any]) -> dict[str, Tensor]:
    tensors = {name: v for name, v in state.items() if isinstance(v, Tensor) and is_plain(v)}
    return {name: tensor for name, tensor in tensors.items() if tensor.nbytes > _SMALL}


def offload_state(store: OffloadStore, state: dict[str, Any], weight: Tensor) -> None:
    """The offloaded tensors stay in the optimizer's `state`, so `state_dict()` works as usual."""
    for name, tensor in _large(state).items():
        state[name] = store.put(tensor, tensor if store.holds(tensor, weight.device) else None)


class StateLoader:
    """Hooks on `load_state_dict`, which would put all the state on its weights' device at once.

    Each large tensor is held back, and torch loads an empty one in its place. That shows the dtype
    that torch would have cast it to. The real one is then cast alike, and offloaded.
    """

    def __init__(
        self, optimizer: Optimizer, store: OffloadStore, is_offloaded: Callable[[], bool]
    ) -> None:
        self._store = store
        self._is_offloaded = is_offloaded
        self._large: dict[Tensor, dict[str, Tensor]] = {}
        self._hooks = (
            optimizer.register_load_state_dict_pre_hook(self._hold_back),
            optimizer.register_load_state_dict_post_hook(self._offload, prepend=True),
        )

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _hold_back(self, optimizer: Optimizer, given: dict[str, Any]) -> dict[str, Any] | None:
        self._large = {}
        is_alone = private.load_hooks(optimizer) == [self._hold_back, self._offload]
        if not (is_alone and self._is_offloaded()):  # another hook may read or change the state
            return None
        self._store.settle()
        numbers = (number for group in given["param_groups"] for number in group["params"])
        states = dict(given["state"])
        for number, weight in zip(numbers, listed_weights(optimizer), strict=False):
            if found := _large(states.get(number, {})):
                self._large[weight] = found
                states[number] = states[number] | {n: t.new_empty(0) for n, t in found.items()}
        return given | {"state": states}

    def _offload(self, optimizer: Optimizer) -> None:
        large, self._large = self._large, {}
        if not large:
            return
        files, store = MappedFiles(), self._store
        store.has_state = True
        for weight, state in optimizer.state.items():
            # Nothing may stay mapped from the checkpoint, which the trainer may overwrite.
            state.update(private.pytree.tree_map_only(Tensor, Tensor.clone, state))
            for name, tensor in large.get(weight, {}).items():
                cast = tensor.to(state[name].dtype)
                state[name] = store.put(cast, store.like(cast, weight.device))
                if files.has(storage := tensor.untyped_storage()):
                    Span.of(storage).release()
        store.settle()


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
