"""The sizes that Dynamo has left open in a graph's inputs, and inputs of other lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat import private
from memsave_fx.ir.graph import SIZES, Graph
from memsave_fx.ops.common import Computed


class OpenSizes:
    def __init__(self, graph: Graph) -> None:
        inputs = enumerate(graph.body.find_nodes(op="placeholder"))
        self._formulas = {at: node.meta[SIZES] for at, node in inputs if SIZES in node.meta}
        self._places: dict[Any, tuple[int, int]] = {}  # where to read each symbol
        for position, formulas in self._formulas.items():
            for index, formula in enumerate(formulas):
                if getattr(formula, "is_Symbol", False):
                    self._places.setdefault(formula, (position, index))

    def read(self, inputs: Sequence[Any]) -> list[int]:
        return [_numbers(inputs[position])[index] for position, index in self._places.values()]

    def resized(self, inputs: Sequence[Any], sizes: Sequence[int]) -> list[Any] | None:
        """`inputs` with fake tensors of these open `sizes`, if those decide all the others."""
        values = dict(zip(self._places, sizes, strict=True))
        resized = list(inputs)
        mode = private.new_fake_mode()
        for position, formulas in self._formulas.items():
            symbols = (f.free_symbols for f in formulas if type(f) is not int)
            if not formulas or not set().union(*symbols) <= values.keys():
                return None
            numbers = [f if type(f) is int else int(f.subs(values)) for f in formulas]
            if isinstance(given := inputs[position], Tensor):
                layout = numbers[: given.dim()], numbers[given.dim() :], given.dtype, given.device
                fake = private.fake_empty(mode, *layout).requires_grad_(given.requires_grad)
                with torch.enable_grad(), mode:
                    resized[position] = fake if given.is_leaf else Computed.apply(fake)
            else:
                resized[position] = numbers[0]
        return resized


def _numbers(value: Tensor | int) -> Sequence[int]:
    return (*value.shape, *value.stride()) if isinstance(value, Tensor) else (value,)
