"""Importing on a torch that lacks a private name. `compat/features.py` then tells the user."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from memsave_fx.errors import MemsaveError

T = TypeVar("T")
FIX = "Upgrade memsave_fx, or install an older torch (2.11 to 2.16 are tested)."
TRACING = "tracing with Dynamo"
MEASURING = "measuring kernels"
features_off: set[str] = set()  # the titles of those that `features.check` has warned of


class _StandIn(type):
    def __getattr__(cls, name: str) -> type:
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise MemsaveError(f"memsave needs a name that torch {torch.__version__} lacks. {FIX}")


class Missing(metaclass=_StandIn):
    """Can be a base class and has every public attribute, but raises when it is called."""


def found(look_up: Callable[[], T], otherwise: Any = Missing) -> T:
    """For a private name that is needed during import."""
    try:
        return look_up()
    except (AttributeError, TypeError, RuntimeError):
        return otherwise
