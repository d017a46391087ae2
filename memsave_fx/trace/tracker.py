"""Following storages until they are freed, without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from torch import Tensor, UntypedStorage

from memsave_fx.compat import private

Record = TypeVar("Record")


class StorageTracker(Generic[Record]):
    """Has a record for each live storage. `on_free` gets the record when its storage is freed."""

    def __init__(self, on_free: Callable[[Record], None]) -> None:
        self.records: dict[int | None, Record] = {}  # by storage id. Only the tracker writes to it.
        self._references: dict[int | None, weakref.ref[UntypedStorage]] = {}
        self._on_free = on_free

    def track(self, tensor: Tensor, record: Record) -> None:
        """Makes `record` that of the storage of `tensor`, in place of any that it had."""
        key = private.storage_id(tensor)
        if key not in self._references:
            self._references[key] = weakref.ref(tensor.untyped_storage(), partial(self._drop, key))
        self.records[key] = record

    def forget(self, key: int | None) -> None:
        """Without calling `on_free`."""
        self._references.pop(key, None)
        self.records.pop(key, None)

    def clear(self) -> None:
        """Forgets every storage, without calling `on_free`."""
        self._references.clear()
        self.records.clear()

    def _drop(self, key: int, _: object) -> None:
        del self._references[key]
        self._on_free(self.records.pop(key))
