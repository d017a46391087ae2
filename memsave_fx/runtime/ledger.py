"""The storages of a running step: how many bytes are held, and which value each has now."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices.speeds import granule_of
from memsave_fx.runtime.lineage import Value
from memsave_fx.runtime.replay import placement

SMALL = 2**16  # bytes. What is no larger, and cannot be made again, is kept or copied for replays.


class Ledger:
    def __init__(self) -> None:
        self.held = 0  # above what was there before the step
        self.keeps_copies = True  # of small tensors that are overwritten
        self.values: dict[int, Value] = {}  # by storage
        self._watches: dict[int, tuple[weakref.ref[Any], int]] = {}  # with the bytes counted
        self._overwritten: dict[int, tuple[Tensor, Tensor] | None] = {}  # from before the step

    def add(self, tensor: Tensor, value: Value | None = None, is_external: bool = False) -> Value:
        """Makes `value`, or a new one, that of the storage of `tensor`."""
        raw, key = tensor.untyped_storage(), private.storage_id(tensor)
        value = value or Value(raw.nbytes(), tensor.device, is_external)

        def on_free(_: object) -> None:
            self.held -= self._watches.pop(key)[1]
            self.values.pop(key, None)

        watch, counted = self._watches.get(key) or (weakref.ref(raw, on_free), 0)
        granule = granule_of(value.device)
        size = 0 if value.is_external else -(-raw.nbytes() // granule) * granule
        self.held += size - counted
        self._watches[key], self.values[key], value.raw = (watch, size), value, weakref.ref(raw)
        return value

    def is_new(self, tensor: Tensor) -> bool:
        """Whether the step made its storage."""
        value = self.values.get(private.storage_id(tensor))
        return value is not None and not value.is_external

    def value_of(self, tensor: Tensor) -> Value:
        """A storage that no kernel here has made was there before."""
        value = self.values.get(private.storage_id(tensor)) or self.add(tensor, is_external=True)
        if not value.maker and value.kept is None and value.raw:
            if value.is_external and value.is_written:
                self._move_to_copy(value)  # as it may well be changed or freed again, unseen
            elif value.is_external or value.nbytes <= SMALL:
                value.kept = tensor.untyped_storage()
        return value

    def before_write(self, tensor: Tensor) -> Value:
        """Returns the value that the storage will have. Replays keep the one that it has."""
        key = private.storage_id(tensor)
        old = self.values.get(key) or self.add(tensor, is_external=True)
        new = Value(old.nbytes, old.device, old.is_external)
        new.is_written, new.is_checked = True, old.is_checked
        if old.is_external and key not in self._overwritten:
            is_copied = self.keeps_copies and old.nbytes <= SMALL and old.storage() is not None
            self._overwritten[key] = (old.tensor(), old.tensor().clone()) if is_copied else None
        holds = old.full_holds()
        for hold in (hold for hold in holds if not hold.chain):  # autograd reads what is there
            old.holds.remove(reference := weakref.ref(hold))
            new.holds.append(reference)
            hold.value = new
        if not (old.is_external and old.is_written):  # for that lies on a copy already
            if (is_needed := any(hold.chain for hold in holds)) or old.kept is not None:
                self._move_to_copy(old, is_needed)
            else:  # no replay starts from it, as with what backward makes
                old.raw = None
        return new

    def _move_to_copy(self, value: Value, is_needed: bool = False) -> None:
        """Parts `value` from its storage. It lives on in a copy if it is small, or `is_needed`."""
        is_kept = self.keeps_copies and not value.maker and value.nbytes <= SMALL
        if value.storage() is None or not (is_needed or is_kept):
            value.raw = value.kept = None
            return
        copy = value.tensor().clone()
        self.add(copy, Value(value.nbytes, value.device, False) if value.is_external else value)
        value.raw = weakref.ref(copy.untyped_storage())
        value.kept = copy.untyped_storage() if is_kept else None
        for hold in value.full_holds():
            hold.tensor = value.tensor(placement(hold.tensor))  # type: ignore[arg-type]
            hold.version = private.version(hold.tensor)

    def undo(self) -> bool:
        """Puts back what the step overwrote of what was there before it, if it can do so wholly."""
        copies: Any = self._overwritten.values()
        for target, copy in copies if (is_whole := all(copies)) else ():
            target.copy_(copy)
        return is_whole

    def close(self) -> None:
        self._watches.clear()
        self.values.clear()
        self._overwritten.clear()
