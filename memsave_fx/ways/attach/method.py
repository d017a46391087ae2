"""What stands in for one method of one object."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import MethodType
from typing import Any

from torch import Tensor

from memsave_fx.options import Options
from memsave_fx.runtime.scope import Scope
from memsave_fx.ways.step import Step, find_loss


class Attached:
    """It lives in the instance's own attributes, so the class and other instances are untouched."""

    def __init__(self, owner: Any, name: str, options: Options, own: Any = None) -> None:
        """`own` is what the instance had under `name`, if not its class's method."""
        self.owner, self.__name__, self.options, self._own = owner, name, options, own

    @classmethod
    def install(cls, owner: Any, name: str, options: Options) -> None:
        own = vars(owner).get(name)
        vars(owner)[name] = cls(owner, name, options, own._own if isinstance(own, cls) else own)

    def remove(self) -> None:
        del vars(self.owner)[self.__name__]
        if self._own is not None:
            vars(self.owner)[self.__name__] = self._own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Trainers follow this to read the signature."""
        return self._own or MethodType(getattr(type(self.owner), self.__name__), self.owner)

    @cached_property
    def step(self) -> Step:
        return TrainersStep(self.__wrapped__, False, self.options)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.owner, self.__name__, self.options, self._own)


class TrainersStep(Step):
    """It is for the trainer to say what a loss may be, such as None for a batch to skip."""

    is_driven = False  # whether the trainer's backward passes will come by us
    waiting: Scope | None = None  # for the next of those

    @property
    def _has_one_loss(self) -> bool:
        return True

    def _finish(self, scope: Scope, result: Any) -> Any:
        loss = find_loss(result)
        self.waiting = scope if self.is_driven else None
        self.fitter.leave_backward(scope, loss if isinstance(loss, Tensor) else None)
        return result
