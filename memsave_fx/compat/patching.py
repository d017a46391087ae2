"""Wrapping another library's function for the length of a block, now or once it is imported."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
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


@contextlib.contextmanager
def after_import(name: str, act: Callable[[ModuleType], None]) -> Iterator[None]:
    """Calls `act` on the module `name`, if that is imported before the block or in it."""

    def find_spec(wanted: str, *where: Any) -> ModuleSpec | None:
        others = (other for other in sys.meta_path if other is not finder and wanted == name)
        spec: Any = next(filter(None, (other.find_spec(name, *where) for other in others)), None)
        if spec:
            spec.loader.exec_module = partial(run_and_act, spec.loader.exec_module)
        return spec

    def run_and_act(run: Callable[[ModuleType], None], module: ModuleType) -> None:
        run(module)
        act(module)

    if name in sys.modules:
        act(sys.modules[name])
    finder: Any = SimpleNamespace(find_spec=find_spec)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
