"""The tape's backward half: reading an empty slot runs its replay, and the replays that feed it.

Slots own their replays, and replays their inputs, so memory goes as autograd releases its nodes.
"""

from __future__ import annotations

import operator
import weakref
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices import checks
from memsave_fx.devices.context import Context
from memsave_fx.errors import MemsaveError
from memsave_fx.ir.tensors import tensors_in, with_tensors
from memsave_fx.ops.common import Computed, unchanged

Placement = tuple[torch.Size, tuple[int, ...], Any, torch.dtype]
"""How a tensor lies on its storage: shape, strides, offset and dtype."""

Port = tuple[bool, int]
"""Whether it is a tensor that a site saves, as opposed to one that it returns; and which."""


def placement(tensor: Tensor) -> Placement:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _view(tensor: Tensor, place: Placement) -> Tensor:
    shape, stride, offset, dtype = place
    if tensor.dtype == dtype:
        return tensor.as_strided(shape, stride, offset)
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, shape, stride)


class Slot:
    """One reader's claim on a tensor: the tensor itself, or the replay that will make it."""

    __slots__ = ("__weakref__", "alias", "is_shared", "placement", "replay", "tensor", "version")
    placement: Placement | None  # None if it is that of the port

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor
        self.version = 0 if tensor is None else private.version(tensor)
        self.replay: Replay | None = None
        self.is_shared = True

    def cut_history(self) -> Tensor | None:
        """For a tensor that stays, whose history could lead back to this slot.

        Like autograd, it holds a leaf itself, so that `.data = ...` shows.
        """
        if (tensor := self.tensor) is None:
            return None
        if not tensor.is_leaf:
            self.tensor = tensor.detach()
        elif tensor.requires_grad or type(tensor) is not Tensor:  # a weight, even a frozen one
            self.alias = tensor.detach()  # by which an update in backward knows to wait
        return self.tensor

    @private.never_compiled
    def read(self) -> Tensor:
        if self.tensor is None:
            _run_replays(self)
        tensor = unchanged(self.tensor, self.version)  # type: ignore[arg-type]
        if self.replay is not None:  # the graph is retained, and can replay it again
            self.tensor = None
        return tensor


def _run_replays(slot: Slot) -> None:
    order, is_final = _due(slot), not private.keeps_graph()
    while order:
        context = order[-1].call.context
        with context.entered():
            order.pop().run(is_final)  # no variable may hold a replay, or a slot, for longer
            while order and order[-1].call.context is context:
                order.pop().run(is_final)


def _due(slot: Slot) -> list[Replay]:
    """The last to run comes first."""
    due: Any = [slot.replay]
    seen = set(due)
    for replay in due:
        for input in replay.inputs:
            if input is not None and input.tensor is None and input.replay not in seen:
                seen.add(input.replay)
                due.append(input.replay)
    due.sort(key=_POSITION, reverse=True)
    return due


_POSITION = operator.attrgetter("call.taped.index")


class Call:
    """One call of a site in the forward pass, without its tensors."""

    __slots__ = (
        *("arguments", "context", "firsts", "function", "memo", "placements", "requires_grad"),
        *("taped", "watched"),
    )

    def __init__(
        self, taped: Any, function: Any, arguments: Any, tensors: list[Tensor], context: Context
    ) -> None:
        self.taped = taped
        self.function = function
        self.arguments = arguments
        self.context = context
        self.requires_grad = [t.requires_grad for t in tensors] if taped.site.needs_grad else None
        # An op may ask `query is key`, so one tensor passed twice must be one tensor again.
        ids = list(map(id, tensors))
        self.firsts = list(map(ids.index, ids)) if len(set(ids)) < len(ids) else None
        self.watched: list[tuple[int, checks.Claim]] = []
        self.placements: dict[Port, Placement] = {}
        self.memo: list[Any] = []


class _Reached(BaseException):
    """Ends a replay that has made all that is wanted of it. No `except Exception` may stop it."""


class Replay:
    __slots__ = ("call", "claims", "inputs", "readers", "stop")

    def __init__(self, call: Call, inputs: list[Slot | None], stop: int | None) -> None:
        self.call, self.inputs, self.stop = call, inputs, stop
        self.readers: dict[Port, list[weakref.ref[Slot]]] = {}
        self.claims: dict[Port, tuple[Placement | None, checks.Claim]] = {}

    def serve(
        self, slot: Slot, port: Port, tolerance: float | None, is_whole: bool = False
    ) -> None:
        """Empties `slot`, to fill it in backward. The last two arguments are for its check."""
        tensor: Any = slot.tensor
        self.promise(slot, port, placement(tensor))
        if tolerance is not None and port not in self.claims:
            claim = checks.on_result(tensor, tolerance, self.call.taped.subject, is_whole)
            self.claims[port] = slot.placement, claim

    def promise(self, slot: Slot, port: Port, place: Placement) -> None:
        slot.placement = None if place == self.call.placements[port] else place
        slot.tensor, slot.replay = None, self
        self.readers.setdefault(port, []).append(weakref.ref(slot))

    def run(self, is_final: bool) -> None:
        call, taped = self.call, self.call.taped
        tensors: Any = [slot and self._argument(i, slot) for i, slot in enumerate(self.inputs)]
        if call.firsts:
            tensors = [tensors[first] for first in call.firsts]
        for position, claim in call.watched:
            claim.check(tensors[position])
        args, kwargs = with_tensors(call.arguments, iter(tensors))
        if taped.shortcut:
            made = [taped.shortcut(call.memo, *args, **kwargs)], list[Tensor]()
        else:
            made = self._rerun(tensors, args, kwargs)
        for port, readers in self.readers.items():
            tensor = made[port[0]][port[1]] if port[1] < len(made[port[0]]) else None
            if tensor is None or placement(tensor) != call.placements[port]:
                raise MemsaveError(
                    f"The {taped.subject} did something else when it was recomputed. Keep the "
                    "settings of torch the same until backward is over, or exclude the module."
                )
            tensor = tensor.detach() if tensor.requires_grad else tensor
            if port in self.claims:
                place, claim = self.claims[port]
                claim.check(_view(tensor, place) if place else tensor)
            for reader in readers:
                if slot := reader():
                    slot.tensor = _view(tensor, slot.placement) if slot.placement else tensor
                    slot.version, slot.is_shared = private.version(slot.tensor), len(readers) > 1
                    slot.replay = None if is_final else self

    def _argument(self, position: int, slot: Slot) -> Tensor:
        tensor, call = slot.read(), self.call
        needs_grad = call.requires_grad and call.requires_grad[position]
        if needs_grad or tensor.requires_grad:
            tensor = tensor.detach()
        is_written = position in call.taped.site.writes
        if is_written and slot.is_shared:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            tensor = _view(tensor.as_strided((size,), (1,), 0).clone(), placement(tensor)).detach()
        if not needs_grad:
            return tensor
        tensor.requires_grad_()  # which decides what the op saves, and some choices of kernel
        return Computed.apply(tensor) if is_written else tensor

    def _rerun(self, tensors: Any, args: Any, kwargs: Any) -> tuple[list[Tensor], list[Tensor]]:
        """What it returns and writes, and what it saves."""
        call, site, saved = self.call, self.call.taped.site, list[Tensor]()
        results, stop = list[Tensor](), self.stop

        def pack(tensor: Tensor) -> None:
            saved.append(tensor)
            if len(saved) == stop:
                raise _Reached

        if site.needs_grad:
            private.push_saved_tensor_hooks(pack, _never)
        try:
            output = call.function(*args, **kwargs)
            results = [output] if type(output) is Tensor else tensors_in(output)
            results += [tensors[position] for position in site.writes]
        except _Reached:
            pass
        finally:
            if site.needs_grad:
                private.pop_saved_tensor_hooks()
            found = saved[:] if site.inner else []
            saved.clear()  # the replay's own graph holds `pack`, and through it these
        return results, found


def _never(_: None) -> Tensor:
    raise MemsaveError("A node that differentiates inside itself cannot be recomputed.")
