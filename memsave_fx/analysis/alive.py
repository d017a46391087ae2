"""Finding objects that no variable in sight leads to."""

from __future__ import annotations

import gc
from typing import TypeVar

T = TypeVar("T")


def instances_of(kind: type[T]) -> list[T]:
    """All that the collector knows of. That takes about as long as a collection."""
    return [item for item in gc.get_objects() if issubclass(type(item), kind)]
