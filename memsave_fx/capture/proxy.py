"""A proxy that records what fx's own would lose, and refuses what it would get wrong."""

from __future__ import annotations

import dis
import functools
import operator
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx

from memsave_fx.compat import private
from memsave_fx.ir.source import is_model_file

INSPECTED = "memsave_inspected"  # on a getattr node whose line asks `is` or `hasattr`

AUGMENTED = tuple(
    getattr(operator, f"i{name}")
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _running(frame: FrameType) -> dis.Instruction:
    return next(i for i in reversed(_instructions(frame.f_code)) if i.offset <= frame.f_lasti)


def _is_testing_type(frame: FrameType) -> bool:
    """Whether `frame` runs `isinstance`, a class pattern, or `.__class__`."""

    def start(instruction: dis.Instruction) -> tuple[int | None, ...]:
        where = instruction.positions or dis.Positions()
        return where.lineno, where.col_offset

    instructions = _instructions(frame.f_code)
    running = _running(frame)
    if running.opname == "MATCH_CLASS" or running.argval == "__class__":
        return True
    return "CALL" in running.opname and any(
        i.argval == "isinstance" and start(i) == start(running) for i in instructions
    )


def _is_in_assertion(frame: FrameType) -> bool:
    """Whether `frame` is working out an argument of `torch._assert`, which is only a message."""

    def span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
        line, end_line, column, end_column = (n or 0 for n in instruction.positions or (0,) * 4)
        return (line, column), (end_line, end_column)

    instructions = _instructions(frame.f_code)
    here, _ = span(_running(frame))
    starts = {span(i)[0] for i in instructions if i.argval == private.TRACEABLE_ASSERT}
    calls = (span(i) for i in instructions if "CALL" in i.opname)
    return any(start in starts and start < here < end for start, end in calls)


def next_name(frame: FrameType) -> Any:
    """The attribute that `frame` is about to look up, if that is what it does next."""
    return next(i for i in _instructions(frame.f_code) if i.offset > frame.f_lasti).argval


def _line_inspects(frame: FrameType) -> bool:
    return any(
        i.opname == "IS_OP" or i.opname.endswith("_NONE") or i.argval == "hasattr"
        for i in _instructions(frame.f_code)
        if i.positions and i.positions.lineno == frame.f_lineno
    )


class Proxy(fx.Proxy):
    tracer: Any
    _is_tensor = False  # known only of the model's inputs
    _attribute_of: tuple[Proxy, str] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        # At once, where fx waits for the first use, by when an in-place op may have changed it.
        attribute = self.tracer.create_proxy("call_function", getattr, (self, name), {})
        attribute._attribute_of = self, name
        caller = sys._getframe(1)
        if is_model_file(caller.f_code.co_filename) and _line_inspects(caller):
            attribute.node.meta[INSPECTED] = True
        return attribute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._attribute_of is None:
            self.tracer.refuse("calls a value that is known only at run time")
        assert self._attribute_of is not None
        self.node.meta.pop(INSPECTED, None)
        owner, name = self._attribute_of
        return self.tracer.create_proxy("call_method", name, (owner, *args), kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "_is_tensor", "_attribute_of"):
            self.tracer.refuse(f"assigns to `.{name}` of a tensor")
        super().__setattr__(name, value)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def __repr__(self) -> str:
        """`str` and `format` come here too."""
        caller = sys._getframe(1)
        if is_model_file(caller.f_code.co_filename) and not _is_in_assertion(caller):
            self.tracer.refuse("makes text of a value that is known only at run time")
        return super().__repr__()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks this before it says no, which would pick a branch silently."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "__instancecheck__":  # as for an abstract class
            caller = sys._getframe(2)
        code = caller.f_code
        if code is torch.is_tensor.__code__ or (
            is_model_file(code.co_filename) and _is_testing_type(caller)
        ):
            if self._is_tensor:
                return torch.Tensor
            self.tracer.refuse("tests the type of a value that is known only at run time")
        return type(self)


def _recorded(function: Callable[[Any, Any], Any]) -> Callable[[Proxy, Any], Any]:
    def method(self: Proxy, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    return method


for _operator in AUGMENTED:
    setattr(Proxy, f"__{_operator.__name__}__", _recorded(_operator))
