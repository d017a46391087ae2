"""Wrapping another library's function for the length of a block."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

_lock = threading.Lock()
_blocks = Counter[tuple[int, str]]()  # how many are in progress, for each attribute
_originals: dict[tuple[int, str], Any] = {}
_INHERITED = object()


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces an attribute of `owner` by what `wrap` makes of it.

    Blocks may nest, and overlap on several threads: the first wraps, and the last unwraps.
    """
    key = id(owner), name
    with _lock:
        if not _blocks[key]:
            replacement = wrap(getattr(owner, name))
            _originals[key] = vars(owner).get(name, _INHERITED)
            setattr(owner, name, replacement)
        _blocks[key] += 1
    try:
        yield
    finally:
        with _lock:
            _blocks[key] -= 1
            if not _blocks[key]:
                del _blocks[key]
                if (original := _originals.pop(key)) is _INHERITED:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)
