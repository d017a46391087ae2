"""Where the gradients of a tile of samples go."""

from __future__ import annotations

import torch
from torch import Tensor


class Rows:
    """Uninitialised tensors with a row for each sample. Each use of a weight adds its share."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors, self._blank = tensors, set(tensors)

    def open(self, name: str) -> tuple[Tensor, bool]:
        """The rows of `name`, and whether they are blank. The caller must then fill them all."""
        is_blank = name in self._blank
        self._blank.discard(name)
        return self._tensors[name], is_blank

    def zeroed(self, name: str) -> Tensor:
        rows, is_blank = self.open(name)
        return rows.zero_() if is_blank else rows

    def add(self, name: str, grad: Tensor) -> None:
        add(*self.open(name), grad)

    def finish(self) -> None:
        for name in list(self._blank):
            self.zeroed(name)


def add(rows: Tensor, is_blank: bool, grad: Tensor) -> None:
    (rows.copy_ if is_blank else rows.add_)(grad)


def add_product(rows: Tensor, is_blank: bool, left: Tensor, right: Tensor) -> None:
    """Adds a batch of matrix products, with no temporary unless their dtype is another."""
    rows = rows.view(len(left), left.size(1), right.size(2))
    if rows.dtype == left.dtype:
        rows.baddbmm_(left, right, beta=0 if is_blank else 1)
    else:
        add(rows, is_blank, torch.bmm(left, right))
