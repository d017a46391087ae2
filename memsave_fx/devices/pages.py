"""The resident pages of tensors that are mapped from a file.

A page that still equals its file can leave resident memory, and comes back when it is read. A page
that was written under a private mapping is the only copy, so Linux is asked about each one first.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch

BLOCK = 2**21  # bytes. One fault may map as much as this round the page that it is for.
_PAGE = mmap.PAGESIZE
_PAGEMAP, _MAPS = "/proc/self/pagemap", "/proc/self/maps"
_FILE_MAP = re.compile(rb"^(\w+)-(\w+) \S+ \S+ \S+ [1-9]", re.MULTILINE)  # it has an inode
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux's advice to read pages in and map them
# Over the last byte of each page's entry. Its top bits say: resident, in swap, from a file.
_FROM_FILE = re.compile(rb"[\xa0-\xbf]+")
_ABSENT = bytes(range(0x40))


class Span(NamedTuple):
    """Of addresses."""

    start: int
    stop: int

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> Span:
        return cls(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    @property
    def nbytes(self) -> int:
        return max(0, self.stop - self.start)

    def widened(self, unit: int = _PAGE) -> Span:
        return Span(self.start - self.start % unit, self.stop + -self.stop % unit)

    def within(self, other: Span) -> Span:
        return Span(max(self.start, other.start), min(self.stop, other.stop))

    def _states(self) -> bytes:
        with open(_PAGEMAP, "rb", buffering=0) as file:
            file.seek(self.start // _PAGE * 8)
            return file.read(self.nbytes // _PAGE * 8)[7::8]

    def absent_bytes(self) -> int:
        """Of the pages that have never been read, or have been released."""
        pages = self.widened()
        return pages.nbytes - len(pages._states().translate(None, _ABSENT)) * _PAGE

    def fetch(self, for_writing: bool = False) -> None:
        """In one call, which is quicker than a fault for each page."""
        if has_pagemap():
            pages = self.widened()
            _madvise()(
                pages.start, pages.nbytes, _POPULATE_WRITE if for_writing else _POPULATE_READ
            )

    def release(self) -> None:
        """Only whole pages go, as another thread may be writing to what lies beside it."""
        inner = Span(self.start + -self.start % _PAGE, self.stop - self.stop % _PAGE)
        for run in _FROM_FILE.finditer(inner._states()):
            start, stop = (inner.start + page * _PAGE for page in run.span())
            _madvise()(start, stop - start, mmap.MADV_DONTNEED)


class Spans:
    """Those that touch are joined."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans: list[Span] = []
        for span in sorted(spans):
            if self._spans and span.start <= (last := self._spans[-1]).stop:
                self._spans[-1] = Span(last.start, max(last.stop, span.stop))
            else:
                self._spans.append(span)

    def holding(self, span: Span) -> Span | None:
        index = bisect_right(self._spans, span.start, key=lambda each: each.start)
        return (
            self._spans[index - 1] if index and span.stop <= self._spans[index - 1].stop else None
        )


class MappedFiles(Spans):
    """All that the process has mapped by now."""

    def __init__(self) -> None:
        found = _FILE_MAP.findall(Path(_MAPS).read_bytes()) if has_pagemap() else ()
        super().__init__(Span(int(start, 16), int(stop, 16)) for start, stop in found)

    def has(self, storage: torch.UntypedStorage) -> bool:
        """As it may have the weights that `from_pretrained` loads."""
        is_borrowed = storage.device.type == "cpu" and not storage.resizable()
        return is_borrowed and storage.nbytes() > 0 and self.holding(Span.of(storage)) is not None


@cache
def has_pagemap() -> bool:
    return os.access(_PAGEMAP, os.R_OK)


@cache
def _madvise() -> Any:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return kind(("madvise", ctypes.CDLL(None)))
