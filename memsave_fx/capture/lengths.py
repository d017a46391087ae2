"""The sizes that Dynamo has left open in a graph's inputs, and inputs of other lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.graph import SIZES, Graph
from memsave_fx.ops.common import Computed

_LONG = 1 / 4  # of the largest open size. A smaller one, such as the batch's, counts as no length.


class OpenSizes:
    def __init__(self, graph: Graph) -> None:
        inputs = enumerate(graph.body.find_nodes(op="placeholder"))
        self._formulas = {at: node.meta[SIZES] for at, node in inputs if SIZES in node.meta}
        self._places: dict[Any, tuple[int, int]] = {}  # where to read each symbol
        self._sizes: set[Any] = set()  # the symbols that are not only strides
        for position, formulas in self._formulas.items():
            for index, formula in enumerate(formulas):
                if getattr(formula, "is_Symbol", False):
                    self._places.setdefault(formula, (position, index))
                    self._sizes.update([formula] * (index < len(formulas) // 2))

    def _values(self, inputs: Sequence[Any]) -> dict[Any, int]:
        return {s: _numbers(inputs[at])[index] for s, (at, index) in self._places.items()}

    def read(self, inputs: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The lengths, and the other open sizes."""
        values = {s: value for s, value in self._values(inputs).items() if s in self._sizes}
        floor = _LONG * max(values.values(), default=0)
        lengths = tuple(value for value in values.values() if value >= floor)
        return lengths, tuple(0 if value >= floor else value for value in values.values())

    def longer(self, inputs: Sequence[Any], factor: int) -> list[Any] | None:
        """`inputs` with fake tensors that are `factor` times as long, if their sizes are known."""
        values, mode = self._values(inputs), private.new_fake_mode()
        floor = _LONG * max((values[symbol] for symbol in self._sizes), default=0)
        for symbol, value in values.items():
            values[symbol] *= factor if value >= floor or symbol not in self._sizes else 1
        longer = list(inputs)
        for position, formulas in self._formulas.items():
            symbols = (f.free_symbols for f in formulas if type(f) is not int)
            if not formulas or not set().union(*symbols) <= values.keys():
                return None
            numbers = [f if type(f) is int else int(f.subs(values)) for f in formulas]
            if isinstance(given := inputs[position], Tensor):
                layout = numbers[: given.dim()], numbers[given.dim() :], given.dtype, given.device
                fake = private.fake_empty(mode, *layout).requires_grad_(given.requires_grad)
                with torch.enable_grad(), mode:
                    longer[position] = fake if given.is_leaf else Computed.apply(fake)
            else:
                longer[position] = numbers[0]
        return longer


def _numbers(value: Any) -> Sequence[int]:
    return (*value.shape, *value.stride()) if isinstance(value, Tensor) else (value,)
