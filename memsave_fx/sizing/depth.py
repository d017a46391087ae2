"""A deep model's figures, from rehearsals of its first layers alone."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn

from memsave_fx.compat import private
from memsave_fx.ops.tensors import tensors_in
from memsave_fx.report import KeptStorage

SHOWN = 2  # the layers that are rehearsed
_FEWEST, _LEAST_WEIGHTS = 6, 5 * 10**7  # a smaller model is quick enough to rehearse whole


@dataclass(frozen=True)
class Stack:
    """Equal layers that hold most of a model's weights."""

    path: str
    layers: nn.Module
    count: int

    @classmethod
    def of(cls, model: Any) -> Stack | None:
        if not isinstance(model, nn.Module):
            return None
        least = max(_LEAST_WEIGHTS, _size(model) // 3)
        found = (
            cls(path, layers, len(layers))
            for path, layers in model.named_modules()
            if isinstance(layers, nn.ModuleList | nn.Sequential)
            and len(layers) >= _FEWEST
            and _size(layers) >= least
            and len(set(map(_shapes, layers))) == 1
        )
        return next(found, None)

    @contextlib.contextmanager
    def cut_to(self, count: int) -> Iterator[None]:
        members = vars(self.layers)[private.MEMBER_TABLES[-1]]
        whole = dict(members)
        members.clear()
        members.update(islice(whole.items(), count))
        try:
            yield
        finally:
            members.update(whole)

    @contextlib.contextmanager
    def noting_input(self, sizes: list[int]) -> Iterator[None]:
        """Adds to `sizes` the bytes that pass from one layer to the next."""
        layer = next(self.layers.children())
        forward = layer.forward

        def noting(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            sizes.append(sum(t.nbytes for t in tensors_in(result) if t.requires_grad))
            return result

        with private.replacing_forward(layer, noting):
            yield

    def of_last(self, rows: tuple[KeptStorage, ...]) -> list[KeptStorage]:
        """The rows of the last layer that was rehearsed, which is typical of the later ones."""
        own = re.compile(rf"{re.escape(self._name(SHOWN - 1))}(\.|$)")
        return [row for row in rows if own.match(row.module)]

    def for_all(self, rows: tuple[KeptStorage, ...]) -> tuple[KeptStorage, ...]:
        start, last = len(self._name(SHOWN - 1)), self.of_last(rows)
        later = (
            replace(row, module=self._name(index) + row.module[start:])
            for index in range(SHOWN, self.count)
            for row in last
        )
        return tuple(sorted((*rows, *later), key=lambda row: -row.bytes))

    def _name(self, index: int) -> str:
        return f"{self.path}.{[*dict(self.layers.named_children())][index]}".lstrip(".")


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _shapes(layer: nn.Module) -> tuple[Any, ...]:
    return type(layer), *((w.shape, w.dtype, w.requires_grad) for w in layer.parameters())
