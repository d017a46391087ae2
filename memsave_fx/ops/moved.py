"""Calling a node that was moved past a switch of grad mode or autocast, as it was called before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memsave_fx.compat import modes


def in_modes(target: str | Callable[..., Any], code: int) -> Callable[..., Any]:
    """`target` is a function or the name of a method, and `code` is from `modes.code_of`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        # Outside an autocast block, nothing would ever clear the cache of casts.
        with modes.Switched(modes.switches_in(code)), modes.uncached_casts():
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = f"moved_{getattr(target, '__name__', target)}"
    return call
