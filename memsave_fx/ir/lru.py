"""A small cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRU(Generic[T]):
    """A cache that forgets what was used longest ago."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.items: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads may share the cache. Two that miss at once both make the item."""
        try:
            self.items.move_to_end(key)
            return self.items[key]
        except KeyError:
            pass
        item = self.items[key] = make()
        if len(self.items) > self._size:
            self.items.popitem(last=False)
        return item
