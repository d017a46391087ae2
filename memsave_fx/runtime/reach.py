"""Saying so when much of a step's memory lies outside the graphs, where no plan can reach it."""

from __future__ import annotations

import bisect
import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from memsave_fx.compat import private
from memsave_fx.ir.plan import Footprint
from memsave_fx.ir.source import Line
from memsave_fx.ir.tensors import is_dense, tensors_in
from memsave_fx.trace import saves

_SHARE, _LEAST = 0.25, 2**20  # of the peak, and in bytes, past which it is worth a warning
_GATES = 6  # a recurrent layer keeps its gates, cells and outputs: this many of its result


class Run(NamedTuple):
    """One run of a graph."""

    first: int  # the sequence numbers of its autograd nodes
    stop: int
    footprint: Footprint | None
    line: Line | None  # where the code after it begins


runs = deque[Run](maxlen=4096)  # the latest, of all models


def survey_backward(output: Any, report: Callable[[tuple[int, Line | None] | None], None]) -> None:
    """As backward reaches `output`, reports the bytes that are out of reach, if they are many."""

    @private.never_compiled
    def on_backward(_: Any) -> None:
        if (task := private.backward_pass_id()) not in _surveyed:
            _surveyed.clear()
            _surveyed[task] = _survey()
        report(_surveyed.get(task))

    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(on_backward)


_surveyed: dict[int, tuple[int, Line | None] | None] = {}


def _survey() -> tuple[int, Line | None] | None:
    known = sorted(runs.copy(), key=lambda run: run.first)
    starts, now = [run.first for run in known], private.running_sequence_number() or 0

    def place(node: Any) -> tuple[int, bool]:
        """The last run that began before `node`, and whether `node` is part of it."""
        index = bisect.bisect_right(starts, number := private.sequence_number(node)) - 1
        return index, index >= 0 and number < known[index].stop

    used, outside, seen = set[int](), Counter[int](), set[Any]()
    for node in (node for node in saves.walk(private.backward_roots()) if node.next_functions):
        index, is_inside = place(node)
        if is_inside:
            used.add(index)
            continue
        found = list(_still_saved(node))
        if not found and private.sequence_number(node) > now:
            found = [(key, size) for key, size in _once_saved(node) if not place(key[0])[1]]
        outside[index] += sum(size for key, size in found if key not in seen)
        seen.update(key for key, _ in found)
    footprints = [footprint for index in used if (footprint := known[index].footprint)]
    total, kept = outside.total(), sum(footprint.kept for footprint in footprints)
    peak = max([total + kept, *(footprint.own_peak for footprint in footprints)])
    if not used or total <= max(_LEAST, _SHARE * peak):
        return None
    index = outside.most_common(1)[0][0]
    return total, known[index if index in used else min(used)].line


def _still_saved(node: Any) -> Iterator[tuple[Any, int]]:
    for _, _, tensor in private.saved_by(node):
        if is_dense(tensor) and not isinstance(private.base_of(tensor), nn.Parameter):
            yield private.storage_id(tensor), tensor.untyped_storage().nbytes()


def _once_saved(node: Any) -> Iterator[tuple[Any, int]]:
    """For a node whose backward has run. Only its result and its inputs have left their sizes."""
    names = private.saved_names(node)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    copies = _GATES if "hx" in {name.rstrip("_") for name in names} else 1
    if "result" in names or copies > 1:
        edges = [(node, 0)]
    elif "self" not in names or (names & {"other", "mat2", "target"} and len(edges) < 2):
        return
    for maker, index in edges:
        if maker.next_functions:
            shape, dtype = private.result_layout(maker, index)
            yield (maker, index), copies * math.prod(shape) * dtype.itemsize
