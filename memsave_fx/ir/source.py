"""Finding the user's line behind a node, a tensor or an error."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch
import torch.fx

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules") + os.sep
_MODULE_BASE = os.path.join(_LAYERS, "module.py")
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MACHINERY = (_TORCH, _PACKAGE, "<frozen", "<eval_with_key")
_STANDARD = os.path.dirname(os.__file__)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class Origin(NamedTuple):
    """Where a node comes from: the path of the innermost module, and a line if one is known."""

    module: str = ""
    line: Line | None = None


ORIGIN = "memsave_origin"


def origin(node: torch.fx.Node) -> Origin:
    return node.meta.get(ORIGIN, Origin())


@functools.cache
def is_user_file(file: str) -> bool:
    return not file.startswith(_MACHINERY) and os.path.dirname(file) != _STANDARD


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def is_model_file(file: str) -> bool:
    """Whether `file` is the user's, or holds one of torch's layers."""
    return is_user_file(file) or (file.startswith(_LAYERS) and file != _MODULE_BASE)


def best_line(lines: Iterable[Line]) -> Line | None:
    """The first of `lines` that is the user's; failing that, the first in a layer of torch's."""
    fallback = None
    for line in lines:
        if is_user_file(line.file):
            return line
        if fallback is None and is_model_file(line.file):
            fallback = line
    return fallback


def frames(frame: FrameType | None, until: CodeType | None = None) -> Iterator[FrameType]:
    """`frame` and its callers, innermost first."""
    while frame is not None and frame.f_code is not until:
        yield frame
        frame = frame.f_back


def line_of_stack(frame: FrameType | None, until: CodeType) -> Line | None:
    return best_line(Line(f.f_code.co_filename, f.f_lineno) for f in frames(frame, until))


def user_line(frame: FrameType | None) -> Line | None:
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and Line(frame.f_code.co_filename, frame.f_lineno)


def line_of_error(error: BaseException) -> Line | None:
    stack = list(traceback.walk_tb(error.__traceback__))
    return best_line(Line(frame.f_code.co_filename, number) for frame, number in reversed(stack))


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def at(line: Line | None) -> str:
    return "" if line is None else f" at {line}"
