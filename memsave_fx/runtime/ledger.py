"""The storages of a running step: how many bytes are held, and which value each has now."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.devices import checks
from memsave_fx.devices.speeds import granule_of
from memsave_fx.ir.tensors import is_foreign, is_weight, storage_id
from memsave_fx.runtime.lineage import LiveValue
from memsave_fx.runtime.replay import placement
from memsave_fx.trace.tracker import StorageTracker

SMALL = 2**16  # bytes. What is no larger, and cannot be made again, is kept or copied for replays.


class Ledger:
    def __init__(self, is_audited: bool) -> None:
        """If it `is_audited`, it compares each value with its fingerprint before relying on it."""
        self.is_audited = is_audited
        self.has_seen_foreign_write = False
        self.held = 0  # above what was there before the step
        self.between = 0  # of the values that lie between graphs, those that are evicted included
        self.can_undo = True  # unless the step has changed what it does not see
        self.keeps_copies = True  # of small tensors that are overwritten
        self._tracker = StorageTracker(self._uncount)
        self.values = self._tracker.records  # by storage
        self._overwritten: dict[int, tuple[Tensor, Tensor] | None] = {}  # from before the step

    def add(
        self, tensor: Tensor, value: LiveValue | None = None, is_external: bool = False
    ) -> LiveValue:
        """Makes `value`, or a new one, that of the storage of `tensor`."""
        raw = tensor.untyped_storage()
        value = value or LiveValue(raw.nbytes(), tensor.device, is_external)
        if old := self.values.get(private.storage_id(tensor)):
            self._uncount(old)
        granule = granule_of(value.device)
        value.counted = 0 if value.is_external else -(-raw.nbytes() // granule) * granule
        value.raw = weakref.ref(raw)
        self.add_bytes(value.counted, value.is_between)
        self._tracker.track(tensor, value)
        return value

    def _uncount(self, value: LiveValue) -> None:
        self.add_bytes(-value.counted, value.is_between)

    def add_between(self, tensor: Tensor) -> LiveValue:
        """For a tensor that the step has made, and that is not inside a graph."""
        value = self.values.get(private.storage_id(tensor)) or self.add(tensor)
        if not value.is_between:
            value.is_between = True
            self.between += value.counted
        return value

    def add_bytes(self, size: int, is_between: bool = False) -> None:
        """Also for bytes that are in no storage of the ledger's. Below zero, it takes them off."""
        self.held += size
        if is_between:
            self.between += size

    def is_new(self, tensor: Tensor) -> bool:
        """Whether the step made its storage."""
        value = self.values.get(private.storage_id(tensor))
        return value is not None and not value.is_external

    def present(self, tensor: Tensor) -> LiveValue:
        """A storage that no kernel here has made was there before."""
        return self.values.get(private.storage_id(tensor)) or self.add(tensor, is_external=True)

    def value_of(self, tensor: Tensor) -> LiveValue:
        """The value that a replay would read in the place of `tensor`."""
        value = self.present(tensor)
        if not self.is_intact(value):
            value = self.present(tensor)
        if not value.is_weight:
            self.note_if_weight(tensor)
        if not (value.is_foreign or value.is_weight) and is_foreign(tensor):
            value = self.expose(tensor)
        is_data = not (value.maker or value.is_written or value.is_weight)
        if is_suspect := self.is_audited and is_data and not private.is_fake(tensor):
            self.audit(value)
        if value.is_foreign or (is_suspect and value.is_external and value.nbytes <= SMALL):
            return self.snapshot(value)
        return value

    def kept(self, value: LiveValue) -> LiveValue:
        """Holds on to `value` for replays, if nothing can make it again and that costs little."""
        if not value.maker and value.kept is None and value.raw:
            if value.is_external and value.is_written:
                self._move_to_copy(value)  # as it may well be changed or freed again, unseen
            elif value.is_external or value.nbytes <= SMALL:
                value.kept = value.raw()
        return value

    def before_write(self, tensor: Tensor) -> LiveValue:
        """Returns the value that the storage will have. Replays keep the one that it has."""
        key = private.storage_id(tensor)
        old = self.present(tensor)
        if old.is_external and key not in self._overwritten:
            is_copied = self.keeps_copies and old.nbytes <= SMALL and old.storage() is not None
            self._overwritten[key] = (old.tensor(), old.tensor().clone()) if is_copied else None
        return self._move_on(old)

    def _move_on(self, old: LiveValue) -> LiveValue:
        new = _successor(old)
        if old.is_foreign:  # from which no replay starts
            old.raw = None
        elif not (old.is_external and old.is_written):  # for that lies on a copy already
            if (is_needed := bool(old.full_holds())) or old.kept is not None:
                self._move_to_copy(old, is_needed)
            else:  # no replay starts from it, as with what backward makes
                old.raw = None
        return new

    # Writes that pass no kernel

    def note_if_weight(self, tensor: Tensor) -> None:
        """By its storage, since a detached weight looks like data."""
        is_trained = tensor.requires_grad and tensor.is_leaf and not is_foreign(tensor)
        if (is_trained or is_weight(tensor)) and storage_id(tensor) is not None:
            value = self.present(tensor)
            value.is_weight = value.is_external

    def expose(self, tensor: Tensor) -> LiveValue:
        """Call it before code outside torch gets at the memory of `tensor`."""
        old = self.present(tensor)
        value = old if old.is_foreign else self.add(tensor, self._move_on(old))
        value.is_foreign = True
        return value

    def audit(self, value: LiveValue) -> None:
        """From now on, `is_intact` will notice a write to it."""
        if value.audit is None and not value.is_foreign:
            value.audit = _fingerprint(value)

    def is_intact(self, value: LiveValue) -> bool:
        """If not, its storage has another value from now on, which is foreign."""
        if value.audit is None or _fingerprint(value) in (None, value.audit):
            return True
        self.has_seen_foreign_write = True
        self.add(value.tensor(), _successor(value)).is_foreign = True
        value.raw = value.kept = None
        return False

    def snapshot(self, value: LiveValue) -> LiveValue:
        """What a replay may read in its place: a copy if it is small, and otherwise nothing."""
        last = value.snapshot
        storage = last and last.storage()
        is_comparable = storage is not None and storage.device.type == "cpu"
        if last and is_comparable and torch.equal(last.tensor(), value.tensor()):
            return last
        value.snapshot = LiveValue(value.nbytes, value.device, is_external=True)
        value.snapshot.raw = value.raw
        self._move_to_copy(value.snapshot)
        return value.snapshot

    def _move_to_copy(self, value: LiveValue, is_needed: bool = False) -> None:
        """Parts `value` from its storage. It lives on in a copy if it is small, or `is_needed`."""
        is_kept = self.keeps_copies and not value.maker and value.nbytes <= SMALL
        if value.storage() is None or not (is_needed or is_kept):
            value.raw = value.kept = None
            return
        copy = value.tensor().clone()
        self.add(copy, LiveValue(value.nbytes, value.device, False) if value.is_external else value)
        value.raw, value.audit = weakref.ref(copy.untyped_storage()), None
        value.kept = copy.untyped_storage() if is_kept else None
        for hold in value.full_holds():
            hold.tensor = value.tensor(placement(hold.tensor))  # type: ignore[arg-type]
            hold.version = private.version(hold.tensor)

    def undo(self) -> bool:
        """Puts back what the step overwrote of what was there before it, if it can do so wholly."""
        copies = list(filter(None, self._overwritten.values()))
        if not self.can_undo or len(copies) < len(self._overwritten):
            return False
        for target, copy in copies:
            target.copy_(copy)
        return True

    def forget_copies(self) -> None:
        """Before code that runs unseen. A copy of a buffer would not show what that writes."""
        for key, value in list(self.values.items()):
            if value.is_external and value.is_written and not value.is_foreign:
                self._tracker.forget(key)

    def close(self) -> None:
        self._tracker.clear()
        self._overwritten.clear()


def _successor(old: LiveValue) -> LiveValue:
    """The next value of its storage. Autograd's holds go to it, as autograd reads what is there."""
    new = LiveValue(old.nbytes, old.device, old.is_external)
    new.is_written, new.is_checked, new.is_foreign = True, old.is_checked, old.is_foreign
    new.is_weight = old.is_weight
    new.is_between = old.is_between
    for hold in old.full_holds():
        if not hold.chain:
            old.holds.remove(reference := weakref.ref(hold))
            new.holds.append(reference)
            hold.value = new
    return new


def _fingerprint(value: LiveValue) -> int | None:
    """None if it has no bytes to look at."""
    if (storage := value.storage()) is None or storage.device.type == "meta":
        return None
    return hash((*checks.fingerprint(value.tensor()).tolist(),))
