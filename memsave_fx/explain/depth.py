"""A deep model's figures, from rehearsals of its first layers alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn

from memsave_fx.compat import private
from memsave_fx.explain.report import KeptStorage
from memsave_fx.ir.tensors import tensors_in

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

    def typical(self, rows: tuple[KeptStorage, ...]) -> list[KeptStorage]:
        """The rows of a layer in the middle, with paths from that layer down.

        The first layer may keep less, as when its input needs no gradient. The last may recompute
        less, since backward needs its tensors at once. So the rows are the last's, and what that
        one keeps has the fate that it has in the first.
        """
        fates = {(row.module, row.source, row.op): row for row in self._rows_of(0, rows)}
        last = self._rows_of(SHOWN - 1, rows)
        pairs = ((row, fates.get((row.module, row.source, row.op), row)) for row in last)
        return [
            replace(row, action=first.action, reason=first.reason) if row.action == "kept" else row
            for row, first in pairs
        ]

    def for_all(self, rows: tuple[KeptStorage, ...]) -> tuple[KeptStorage, ...]:
        typical = self.typical(rows)
        later = (
            replace(row, module=self._name(index) + row.module)
            for index in range(SHOWN, self.count)
            for row in typical
        )
        return tuple(sorted((*rows, *later), key=lambda row: -row.bytes))

    def _rows_of(self, index: int, rows: tuple[KeptStorage, ...]) -> list[KeptStorage]:
        name = self._name(index)
        own = (row for row in rows if f"{row.module}.".startswith(f"{name}."))
        return [replace(row, module=row.module.removeprefix(name)) for row in own]

    def _name(self, index: int) -> str:
        return f"{self.path}.{[*dict(self.layers.named_children())][index]}".lstrip(".")


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _shapes(layer: nn.Module) -> tuple[Any, ...]:
    return type(layer), *((w.shape, w.dtype, w.requires_grad) for w in layer.parameters())
