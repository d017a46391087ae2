"""Frozen weights of a device, whose values stay on the host.

Each is still the same parameter, of the same device. A kernel that reads it gets a copy, and what a
kernel writes goes back to the host. So evaluation, generation and loading need nothing more.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.devices.copies import Courier
from memsave_fx.ir.tensors import is_plain
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.trace.traits import Trait, traits_of, written_tensors


class _Home:
    """The values of one weight."""

    def __init__(self, place: Tensor, courier: Courier) -> None:
        self.place, self.courier = place, courier
        self._version = private.version(place)

    def in_dtype(self, dtype: torch.dtype) -> _Home:
        """The same bytes."""
        is_same = dtype == self.place.dtype
        return self if is_same else _Home(self.place.view(-1).view(dtype), self.courier)

    def fetch(self, device: torch.device) -> Tensor:
        if self._version != (version := private.version(self.place)):
            self._version = version
            self.courier.settle()  # which forgets a copy that was made ahead
        return self.courier.fetch(self.place, device)

    def write(self, part: Tensor, values: Tensor) -> None:
        self.courier.settle()
        part.copy_(values)


class Hosted(Tensor):
    """A weight, or a view of one. A view copies nothing, so backward holds no weight either."""

    part: Tensor  # of its home's place
    _home: _Home
    __torch_function__ = private.no_torch_function_override  # type: ignore[assignment]

    def __new__(cls, home: _Home, part: Tensor, device: torch.device) -> Hosted:
        layout = part.shape, part.stride(), part.storage_offset() - home.place.storage_offset()
        hosted = private.new_wrapper(cls, *layout, dtype=part.dtype, device=device)
        hosted._home, hosted.part = home, part
        return hosted

    def __init__(self, *_: object) -> None:
        pass

    def fetched(self) -> Tensor:
        whole = self._home.fetch(self.device)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if Trait.VIEW in traits_of(func) and isinstance(first, cls):
            return first._view(func, args[1:], kwargs)
        copies: dict[int, Tensor] = {}

        def copy_of(hosted: Hosted) -> Tensor:
            if id(hosted) not in copies:
                copies[id(hosted)] = hosted.fetched()
            return copies[id(hosted)]

        real_args, real_kwargs = private.pytree.tree_map_only(cls, copy_of, (args, kwargs))
        result = func(*real_args, **real_kwargs)
        for target in written_tensors(func, args, kwargs):
            if isinstance(target, cls):
                target._home.write(target.part, copies[id(target)])
                result = target if result is copies[id(target)] else result
        return result

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Worked out without data, as the place may lie anywhere in its storage."""
        shadow = torch.empty_like(self._home.place, device="meta")
        shadow = shadow.as_strided(self.shape, self.stride(), self.storage_offset())

        def hosted(view: Tensor) -> Hosted:
            home = self._home.in_dtype(view.dtype)
            start = home.place.storage_offset() + view.storage_offset()
            return Hosted(
                home, home.place.as_strided(view.shape, view.stride(), start), self.device
            )

        with private.no_dispatch_modes():
            return private.pytree.tree_map_only(Tensor, hosted, func(shadow, *args, **kwargs))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """They get a home of their own, so any views of the old values keep those."""
        if not isinstance(values, Hosted):
            place = values.detach().contiguous().cpu()
            values = Hosted(_Home(place, self._home.courier), place, values.device)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self._home, self.part = values._home, values.part

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with torch.no_grad():
            twin = self.clone()
        return nn.Parameter(twin, self.requires_grad) if isinstance(self, nn.Parameter) else twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a tensor of the host's, so that the file opens without memsave."""
        is_weight = isinstance(self, nn.Parameter)
        plain = nn.Parameter(self.part, self.requires_grad) if is_weight else self.part
        return plain.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.part!r}, for {self.device}"


def may_be_hosted(weight: Tensor) -> bool:
    """Only if no other tensor or array can see its memory, and no trace refers to it."""
    if weakref.getweakrefs(weight):
        return False
    if type(weight) is not nn.Parameter or not is_plain(weight) or not weight.is_contiguous():
        return False
    return private.tensors_on(weight) == 1 and (
        weight.is_cpu or weight.untyped_storage().resizable()
    )


def host(
    weights: Mapping[Tensor, list[nn.Module]], device: torch.device, store: OffloadStore
) -> list[Tensor]:
    """Makes `weights` those of `device`, with their values on the host. Each has its owners.

    One that is on the host already stays where it is. Returns those that could be changed.
    """
    courier, found = Courier(overlaps=True), list[Tensor]()
    for weight, owners in weights.items():
        place = weight.data if weight.is_cpu else store.put(weight.data)
        store.settle()
        twin = nn.Parameter(Hosted(_Home(place, courier), place, device), requires_grad=False)
        vars(twin).update(vars(weight))
        with contextlib.suppress(RuntimeError):  # if an autograd graph refers to it
            torch.utils.swap_tensors(weight, twin)
        if isinstance(weight, Hosted):
            found.append(weight)
            for owner in owners:
                owner.register_state_dict_post_hook(_with_places)
    return found


def _with_places(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Code that saves a state reads its memory directly."""
    for name, _weight in module.named_parameters(recurse=False):
        if isinstance(value := state.get(prefix + name), Hosted):
            state[prefix + name] = value.part
