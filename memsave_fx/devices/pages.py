"""The resident pages of tensors that are mapped from a file.

A page that still equals its file can leave resident memory, and comes back when it is read. A page
that was written under a private mapping is the only copy, so Linux is asked about each one first.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from functools import cache
from typing import Any, NamedTuple

import torch

BLOCK = 2**21  # bytes. One fault may map as much as this round the page that it is for.
_PAGEMAP = "/proc/self/pagemap"
_POPULATE_READ, _POPULATE_WRITE = 22, 23  # Linux's advice to read pages in and map them
# Over the last byte of each page's entry. Its top bits say: resident, in swap, from a file.
_FROM_FILE = re.compile(rb"[\xa0-\xbf]+")
_ABSENT = bytes(range(0x40))


class Pages(NamedTuple):
    start: int  # addresses, each at the start of a page
    stop: int

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> Pages:
        start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        return cls(start - start % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE)

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def _states(self) -> bytes:
        with open(_PAGEMAP, "rb", buffering=0) as file:
            file.seek(self.start // mmap.PAGESIZE * 8)
            return file.read(self.nbytes // mmap.PAGESIZE * 8)[7::8]

    def absent_bytes(self) -> int:
        """Of those that have never been read, or have been released."""
        return self.nbytes - len(self._states().translate(None, _ABSENT)) * mmap.PAGESIZE

    def fetch(self, for_writing: bool = False) -> None:
        """In one call, which is quicker than a fault for each."""
        if _has_pagemap():
            _madvise()(self.start, self.nbytes, _POPULATE_WRITE if for_writing else _POPULATE_READ)

    def release(self) -> None:
        """With what their faults have mapped on either side. No value changes."""
        near = Pages(self.start - self.start % BLOCK, self.stop + -self.stop % BLOCK)
        for run in _FROM_FILE.finditer(near._states()):
            start, stop = (near.start + page * mmap.PAGESIZE for page in run.span())
            _madvise()(start, stop - start, mmap.MADV_DONTNEED)


def is_mapped(storage: torch.UntypedStorage) -> bool:
    """Whether it lies in a file, as the weights that `from_pretrained` loads may."""
    if storage.device.type != "cpu" or storage.resizable() or not storage.nbytes():
        return False
    if not _has_pagemap():
        return False
    middle = storage.data_ptr() + storage.nbytes() // 2
    ctypes.string_at(middle, 1)  # only a resident page shows where it is from
    start = middle - middle % mmap.PAGESIZE
    page = Pages(start, start + mmap.PAGESIZE)
    if is_from_file := bool(_FROM_FILE.match(page._states())):
        page.release()
    return is_from_file


@cache
def _has_pagemap() -> bool:
    return os.access(_PAGEMAP, os.R_OK)


@cache
def _madvise() -> Any:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return kind(("madvise", ctypes.CDLL(None)))
