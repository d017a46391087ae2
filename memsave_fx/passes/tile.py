"""Choosing the runs of nodes to tile, and the size of their tiles."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from memsave_fx.analysis.dataflow import Op, Value
from memsave_fx.analysis.flow import has_rule
from memsave_fx.analysis.loop import BIG, Loop, find_loop, spared
from memsave_fx.passes.survey import Survey, stays_outside
from memsave_fx.runtime.depthwise import is_one_channel

SMALLEST = 2**17  # no tensor of up to this many elements is tiled
_CPU_TILE = 2**19  # elements, so that a tile's tensors stay in the cache
_GPU_TILE = 2**24  # so that a kernel takes far longer than its launch
_MAX_REACH = 2_000  # nodes on either side of a region's largest tensor


@dataclass(frozen=True)
class Region:
    nodes: tuple[str, ...]
    size: int | None  # of a tile, in elements of its largest tensor; None if Inductor fuses it


def find_regions(survey: Survey, tightness: int) -> list[Region]:
    """The regions that cost little time; with `tightness`, also those of the largest tensors."""
    search = _Search(survey, tightness)
    for position, trace in survey.modules.items():
        values = [value for op in trace.ops for value in op.results]
        if values and (largest := max(values, key=lambda value: value.numel)).numel > SMALLEST:
            loop = find_loop(trace.ops, 0, _tile_size(largest, 0, tightness))
            if loop and _is_cheap_and_pays(loop, len(survey.nodes)):
                search.claim(range(position, position + 1), loop, {position})
    search.try_seeds(SMALLEST, search.cheap)
    if tightness and (seeds := search.seeds(SMALLEST)):
        floor = max(SMALLEST, seeds[0].numel >> tightness)
        search.try_seeds(floor, partial(search.costly, floor))
    return search.regions


def _tile_size(largest: Value, weights: int, tightness: int) -> int:
    """Each tile reads all the weights and makes a gradient for them, so it should not be tiny."""
    ideal = _CPU_TILE if largest.device.type == "cpu" else _GPU_TILE
    return max(ideal // 32, min(max(ideal, weights // 4), largest.numel // 8) // 4**tightness)


def _is_slow_to_rerun(op: Op) -> bool:
    """A convolution of one channel is faster twice in tiles than once whole."""
    return op.kernel.is_heavy and not is_one_channel(op)


def _is_compute_bound(op: Op) -> bool:
    moved = sum(value.nbytes for value in (*op.inputs, *op.results))
    return _is_slow_to_rerun(op) and op.kernel.cost > 4 * moved


def _is_cheap_and_pays(loop: Loop, length: int) -> bool:
    """Whether to tile `loop` with no budget, in a graph of `length` nodes."""
    largest = max(value.nbytes for value in loop.made)
    dropped = sum(value.nbytes for value in loop.inner if value.is_saved)
    read = [value for value, axis in loop.inputs if axis]
    if dropped < sum(value.nbytes for value in read if not value.root.is_saved):
        return False
    heavy = list(filter(_is_slow_to_rerun, loop.body))
    # What the graph returns is built anyway, so it does not count.
    passed_on = sum(value.nbytes for value, _ in loop.outputs if value.last_read < length - 1)
    if passed_on > largest / 4:
        return not heavy and dropped >= 4 * largest  # recomputing alone does as well for less
    # A large tensor is made and reduced again. That is worth a rerun of the product that makes it.
    if heavy and heavy[0] is next(iter(loop.body)) and sum(v.nbytes for v in read) <= largest / 2:
        del heavy[0]
    share = sum(op.kernel.cost for op in heavy) / sum(op.kernel.cost for op in loop.body)
    return dropped >= largest / 2 and share <= 1 / 4


class _Search:
    def __init__(self, survey: Survey, tightness: int) -> None:
        self.regions: list[Region] = []
        self._survey, self._tightness = survey, tightness
        self._free = dict(survey.ops)

    def seeds(self, floor: int) -> list[Value]:
        values = (value for ops in self._free.values() for op in ops for value in op.results)
        large = (value for value in values if value.numel > floor and value.base is None)
        return sorted(large, key=lambda value: -value.numel)

    def try_seeds(
        self, floor: int, grow: Callable[[Value], Iterator[tuple[range, Loop, bool]]]
    ) -> None:
        tried: set[Op | None] = set()
        for seed in self.seeds(floor):
            if seed.op and seed.op not in tried and seed.op.position in self._free:
                for window, loop, pays in grow(seed):
                    tried.update(op for op in loop.body if not op.kernel.is_heavy)
                    if pays and self.claim(window, loop, {op.position for op in loop.body}):
                        break

    def cheap(self, seed: Value) -> Iterator[tuple[range, Loop, bool]]:
        for admits in (
            lambda op: op is seed.op or not _is_compute_bound(op),
            lambda op: not op.kernel.is_heavy,
        ):
            for window, loop in self._loop(seed, BIG * seed.numel, admits):
                yield window, loop, _is_cheap_and_pays(loop, len(self._survey.nodes))

    def costly(self, floor: int, seed: Value) -> Iterator[tuple[range, Loop, bool]]:
        def admits(op: Op) -> bool:
            return not op.kernel.is_heavy or any(v.numel > floor for v in (*op.inputs, *op.results))

        for window, loop in self._loop(seed, floor, admits):
            yield window, loop, spared(loop, 0) > seed.nbytes / 4

    def _loop(
        self, seed: Value, big: float, admits: Callable[[Op], bool]
    ) -> Iterator[tuple[range, Loop]]:
        """The loop through `seed`, if there is one, and the nodes from its first op to its last."""

        def is_open(position: int) -> bool:
            return position in self._free and all(
                admits(op) and (has_rule(op) or all(v.numel < big for v in op.inputs + op.results))
                for op in self._free[position]
            )

        def reach(step: int) -> int:
            ahead = range(at, at + step * _MAX_REACH, step)
            return next((position for position in ahead if not is_open(position)), ahead.stop)

        assert seed.op is not None
        at = seed.op.position
        window = range(reach(-1) + 1, reach(1))
        while at in window:
            ops = [op for position in window for op in self._free[position]]
            if walls := [op.position for op in ops if op.writes_before(window.start)]:
                start = max((wall + 1 for wall in walls if wall <= at), default=window.start)
                window = range(start, min((w for w in walls if w >= at), default=window.stop))
                continue
            loop = find_loop(ops, window[-1], _tile_size(seed, 0, self._tightness), seed)
            if loop is None:
                return
            first, *_, last = (op.position for op in (*loop.body, [*loop.body][-1]))
            if window == (window := range(first, last + 1)):
                yield window, loop
                return

    def claim(self, window: range, loop: Loop, body: set[int]) -> bool:
        """Makes a region, unless the graph goes on to change a tensor that it would keep."""
        if self._survey.is_changed_later(window, body):
            return False
        weights = sum(value.numel for value, axis in loop.inputs if axis is None)
        size = _tile_size(max(loop.made, key=lambda value: value.numel), weights, self._tightness)
        # In whole rows, so that a smaller input never gets a larger tile than was planned for.
        size = max(1, size // loop.row_size) * loop.row_size
        nodes = (self._survey.nodes[position] for position in window)
        self.regions.append(Region(tuple(n.name for n in nodes if not stays_outside(n)), size))
        for position in window:
            self._free.pop(position, None)
        return True
