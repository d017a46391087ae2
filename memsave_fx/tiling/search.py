"""The pass that offers runs of nodes to tile, each with the size of its tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from memsave_fx.ir.device import Device
from memsave_fx.ir.plan import Candidate, Form, Kind
from memsave_fx.tiling.body import Body
from memsave_fx.tiling.calls import TracedCall, trace_module
from memsave_fx.tiling.cpu_kernels import faster_way
from memsave_fx.tiling.cuts import cut
from memsave_fx.tiling.find import CONVOLUTION, find_loop, largest_size, spared
from memsave_fx.tiling.forward_grads import find_early
from memsave_fx.tiling.loop import BIG, Loop, Tiling
from memsave_fx.tiling.rules import has_rule, takes_statistics
from memsave_fx.tiling.survey import Survey, stays_outside
from memsave_fx.trace.dataflow import Op, Operand
from memsave_fx.trace.recorder import Recorder
from memsave_fx.trace.traits import Trait, traits_of

SMALLEST = 2**17  # no tensor of up to this many elements is tiled
_PASSES, _MIN_WORK = 8, 5_000  # over the operands of the graph's kernels, between two regions
_EARLY_TIGHTNESS = 1  # the tightest tiles that take their gradients in the forward pass
_TIGHTEST = 3
_PAIRING = 16  # a tensor of pairs of rows is at least so many times the size of those rows
_THIN = 8  # a weight of low rank is at least so many times as long as it is wide
_FEWEST_QUERIES = 128  # in a tile of attention
_JOINT_LAYERS = 2  # of a network on such pairs, that the default reruns
_MAX_REACH = 2_000  # nodes on either side of a region's largest tensor


@dataclass(eq=False)
class Tiler:
    survey: Survey
    device: Device
    has_budget: bool
    is_last: bool  # whether backward is expected to follow this graph at once

    @cached_property
    def _modules(self) -> dict[int, TracedCall]:
        """By position, the opaque modules that make a large tensor and only run kernels."""
        survey, found = self.survey, {}
        for position, (node, record) in enumerate(zip(survey.nodes, survey.records, strict=True)):
            call = survey.traced.calls.get(node.name)
            is_large = any(math.prod(storage.shape) > SMALLEST for storage in record.made)
            if call and is_large and node.op == "call_module" and position not in survey.untouched:
                module = survey.traced.graph.fetch(node.target)
                with call.stand_ins(module) as arguments, Recorder():  # which guesses at branches
                    if traced := trace_module(module, *arguments):
                        found[position] = traced
        return found

    def offer(self, tightness: int) -> Form:
        """The regions that cost little time; with `tightness`, also the largest tensors'.

        Past `_TIGHTEST`, whole stretches of layers come first, in ever more tiles.
        """
        stretched, tightness = tightness - _TIGHTEST, min(tightness, _TIGHTEST)
        search = _Search(self, tightness)
        if stretched > 0:
            search.count = 2 * 2**stretched
            search.try_seeds(search.seeds(SMALLEST), search.stretch)
            search.count = 0
        for position, call in self._modules.items():
            values = [value for op in call.ops for value in op.results]
            if values and (largest := max(values, key=lambda value: value.numel)).numel > SMALLEST:
                loop = find_loop(call.ops, 0, search.tile_size(largest, 0))
                if loop and search.is_cheap_and_pays(loop):
                    search.claim(range(position, position + 1), loop, {position})
        search.try_seeds(search.seeds(SMALLEST), search.cheap)
        if tightness and (seeds := search.seeds(SMALLEST)):
            floor = max(SMALLEST, seeds[0].numel >> tightness)
            search.least = floor // 8  # beside whole tensors of `floor`, less would gain little
            seeds = search.seeds(floor) + search.narrowed(floor)
            search.try_seeds(seeds, partial(search.costly, floor))
        return tuple(search.regions)


def _size(ops: Iterable[Op]) -> int:
    return sum(1 + len(op.inputs) for op in ops)


def _positions(loop: Loop) -> set[int]:
    return {op.position for op in loop.body}


def _is_small(op: Op, big: float) -> bool:
    """Whether it may as well run whole. A mask that is drawn is packed into bits."""
    return op.kernel.is_random or all(value.numel < big for value in op.inputs + op.results)


def _rebuilt(loop: Loop) -> int:
    """The bytes of concatenations that come back anyway, as the gradients of their parts."""
    joins = (v.op for v in loop.inner if v.op and not v.is_saved)
    parts = {part for op in joins if Trait.JOINS in traits_of(op.func) for part in op.inputs}
    return sum(part.nbytes for part in parts if part.requires_grad and part not in loop.made)


def is_head(op: Op, largest: int) -> bool:
    """Whether it is a product that expands its input to nearly `largest` elements."""
    is_product = op.kernel.is_heavy and op.kernel.name in ("mm", "addmm", "bmm")
    return is_product and op.results[0].numel >= max(largest / 4, 2 * op.inputs[-2].numel)


def _repays_its_sum(head: Op) -> bool:
    """Tiles add up a weight's gradient in float32. For one in half precision, that may take more
    than the head's whole result and its gradient."""
    weight, result = head.inputs[-1], head.results[0]
    is_widened = weight.requires_grad and weight.dtype.itemsize < 4
    return not is_widened or 4 * weight.numel < 2 * result.nbytes


def _is_low_rank(op: Op) -> bool:
    """Whether it is a product with a weight as thin as an adapter's."""
    shape = op.inputs[-1].shape if op.kernel.name in ("mm", "addmm") else (1,)
    return _THIN * min(shape) <= max(shape)


def _reads_pairs(op: Op) -> bool:
    """Whether a few light ops make the largest input of `op` out of far smaller tensors."""
    largest = max(op.inputs, key=lambda value: value.numel, default=None)
    large = [largest] if largest else []
    for value in large:
        if not value.op or value.op.kernel.is_heavy or len(large) > _PAIRING:
            return False
        large += (v for v in value.op.inputs if _PAIRING * v.root.numel > large[0].numel)
    return bool(large)


def _is_attention(op: Op) -> bool:
    return Trait.ATTENTION in traits_of(op.func)


def _is_wall_of_attention(op: Op) -> bool:
    """A fused kernel holds little, unless it has a mask that is larger than its queries."""
    masks = op.inputs[3:]
    return _is_attention(op) and all(mask.root.numel <= op.inputs[0].numel for mask in masks)


def _is_slow_to_rerun(op: Op) -> bool:
    """A kernel that has a faster way in tiles takes less time twice there than once whole."""
    return op.kernel.is_heavy and not faster_way(op)


class _Search:
    def __init__(self, tiler: Tiler, tightness: int) -> None:
        self.regions: list[Candidate] = []
        self.least = 0  # elements in a tile
        self.count = 0  # of the tiles of a stretch, while those are sought
        self._survey, self._device = tiler.survey, tiler.device
        self._tightness = tightness
        self._has_budget = tiler.has_budget
        self._has_room = tiler.is_last  # for early gradients of weights
        self._free = dict(tiler.survey.ops)
        # Each seed may look at the whole graph, so the search gives up where it finds nothing.
        self._work = self._patience = _MIN_WORK + _PASSES * sum(map(_size, self._free.values()))
        self._largest = next((seed.numel for seed in self.seeds(0)), 0)

    def _sizes(self, weights: int) -> Tiling:
        """Each tile reads all the weights and makes a gradient for them, so it must not be tiny."""
        return Tiling(max(self._device.tile, weights // 4), self._device.tile // 32)

    def tile_size(self, largest: Operand, weights: int) -> int:
        if self.count:
            return largest.numel // self.count
        sizes = self._sizes(weights)
        size = max(sizes.least, self.least, sizes.of(largest.numel) // 4**self._tightness)
        if not self._device.is_gpu:
            return size
        # Smaller tiles would spend their time on launches, and on reading the weights again.
        return max(size, min(self._device.tile // 8, largest.numel // 32), weights // 32)

    def _time(self, ops: Iterable[Op]) -> int:
        return sum(self._device.time(op.kernel) for op in ops)

    def _is_compute_bound(self, op: Op) -> bool:
        moved = sum(value.nbytes for value in (*op.inputs, *op.results))
        return _is_slow_to_rerun(op) and self._time([op]) > 4 * moved / self._device.bandwidth

    def is_cheap_and_pays(self, loop: Loop) -> bool:
        """Whether to tile `loop` with no budget."""
        largest = max(value.nbytes for value in loop.made)
        dropped = sum(value.nbytes for value in loop.inner if value.is_saved)
        read = [value for value, axis in loop.inputs if axis]
        is_expanding = sum(value.nbytes for value in read) <= largest / 2
        if is_expanding and 2 * loop.size >= self._largest:
            dropped = sum(value.nbytes for value in loop.inner)  # which may still set the peak
        if dropped < sum(value.nbytes for value in read if not value.root.is_saved):
            return False
        heavy, end = list(filter(_is_slow_to_rerun, loop.body)), len(self._survey.nodes) - 1
        # What the graph returns is built anyway, so it does not count.
        passed_on = sum(value.nbytes for value, _ in loop.outputs if value.last_read < end)
        if passed_on > largest / 4:
            return not heavy and dropped >= 4 * largest  # recomputing alone does as well for less
        # A large tensor is made and reduced again, which is worth a rerun of the product behind it.
        if is_expanding:
            starts = [op for op in heavy if loop.made.keys().isdisjoint(op.inputs)]
            free = [op for op in starts if op is heavy[0] or is_head(op, loop.size)]
            free += filter(_is_attention, heavy)
            if passed_on <= largest / _PAIRING:
                wanted = Body(loop, is_compiled=False, keeps_selections=True).wanted
                heavy = [op for op in heavy if op.results[0] in wanted]  # as the rest is not rerun
                free += [op for op in heavy[:1] if op.results[0].numel == loop.size]
                # Pairs of rows that meet in a small network are made from next to nothing.
                is_pairing = _PAIRING * sum(value.nbytes for value in read) <= largest
                free += heavy if is_pairing and len(heavy) <= _JOINT_LAYERS else ()
            heavy = [op for op in heavy if op not in free]
        return dropped >= largest / 2 and self._time(heavy) <= self._time(loop.body) / 4

    def seeds(self, floor: int) -> list[Operand]:
        values = (value for ops in self._free.values() for op in ops for value in op.results)
        large = (value for value in values if value.numel > floor and value.base is None)
        return sorted(large, key=lambda value: -value.numel)

    def narrowed(self, floor: int) -> list[Operand]:
        """The small results of convolutions, whose workspace is as large as what they read."""
        ops = (op for own in self._free.values() for op in own if op.func is CONVOLUTION)
        return [op.results[0] for op in ops if op.results[0].numel <= floor < op.inputs[0].numel]

    def try_seeds(
        self, seeds: list[Operand], grow: Callable[[Operand], Iterator[tuple[range, Loop, bool]]]
    ) -> None:
        tried, self._work = set[Op | None](), self._patience
        for seed in seeds:
            if self._work < 0:
                return
            if seed.op and seed.op not in tried and seed.op.position in self._free:
                for window, loop, pays in grow(seed):
                    tried.update(op for op in loop.body if not op.kernel.is_heavy)
                    if pays and self._claim_in_parts(window, loop):
                        self._work = self._patience
                        break

    def _claim_in_parts(self, window: range, loop: Loop) -> bool:
        """A stretch is cut where little crosses, provided that each part can be a region."""
        if not self.count:
            return self.claim(window, loop, _positions(loop))
        share = max(1 / self.count, loop.share(0))
        windows = cut(loop, window, share)
        loops = [self._loop_of_part(part, share) for part in windows] if len(windows) > 1 else []
        if not loops or not all(loops):
            return self.claim(window, loop, _positions(loop))
        for part, own in zip(windows, filter(None, loops), strict=True):
            self.claim(part, own, _positions(own))
        return True

    def _loop_of_part(self, part: range, share: float) -> Loop | None:
        ops = [op for position in part for op in self._free[position]]
        if any(op.writes_before(part.start) for op in ops):
            return None
        size = largest_size(ops) // self.count
        loop = find_loop(ops, part[-1], size, is_stretch=True)
        is_fine = loop and loop.share(size) <= 2 * share
        return (
            loop
            if loop and is_fine and not self._survey.is_changed_later(part, _positions(loop))
            else None
        )

    def cheap(self, seed: Operand) -> Iterator[tuple[range, Loop, bool]]:
        def is_light(op: Op) -> bool:
            return not (op.kernel.is_heavy or op.kernel.is_random or takes_statistics(op))

        def is_affordable(op: Op) -> bool:
            if is_head(op, seed.numel) and not _repays_its_sum(op):
                return False
            is_free = op is seed.op or is_head(op, seed.numel) or _reads_pairs(op)
            is_wall = op.kernel.is_random or takes_statistics(op) or _is_wall_of_attention(op)
            return not is_wall and (is_free or not self._is_compute_bound(op))

        def starts_at_seed(op: Op) -> bool:
            return is_affordable(op) and (is_light(op) or op.index >= seed.op.index)  # type: ignore[union-attr]

        assert seed.op is not None
        ways = [is_affordable, starts_at_seed, is_light]
        for admits in ways if seed.op.kernel.is_heavy else ways[::2]:
            for window, loop in self._loop(seed, BIG * seed.numel, admits):
                yield window, loop, self.is_cheap_and_pays(loop)

    def costly(self, floor: int, seed: Operand) -> Iterator[tuple[range, Loop, bool]]:
        def admits(op: Op) -> bool:
            # A norm may also standardise a weight. A region past several would hold them all.
            if takes_statistics(op):
                maker = op.inputs[0].root.op
                return op.inputs[0].numel < floor or bool(maker and maker.func is CONVOLUTION)
            if op.kernel.is_random:
                return 8 * op.results[0].numel > floor
            is_large = any(value.numel > floor for value in op.inputs + op.results)
            is_light = not op.kernel.is_heavy or _is_low_rank(op)
            return is_light or (is_large and not _is_wall_of_attention(op))

        for window, loop in self._loop(seed, floor, admits):
            yield window, loop, spared(loop, 0) - _rebuilt(loop) > seed.nbytes / 4

    def stretch(self, seed: Operand) -> Iterator[tuple[range, Loop, bool]]:
        """All the layers round `seed` in which rows do not mix."""
        for window, loop in self._loop(seed, BIG * seed.numel, lambda op: not takes_statistics(op)):
            heavy = sum(op.kernel.is_heavy for op in loop.body)
            is_fine = loop.share(0) <= 1 / 4
            yield window, loop, is_fine and heavy > 2 and spared(loop, 0) > 4 * seed.nbytes

    def _loop(
        self, seed: Operand, big: float, admits: Callable[[Op], bool]
    ) -> Iterator[tuple[range, Loop]]:
        """The loop through `seed`, if there is one, and the nodes from its first op to its last."""

        def is_open(position: int) -> bool:
            return position in self._free and all(
                admits(op) and (has_rule(op) or _is_small(op, big)) for op in self._free[position]
            )

        def reach(step: int) -> int:
            ahead = range(at, at + step * _MAX_REACH, step)
            return next((position for position in ahead if not is_open(position)), ahead.stop)

        assert seed.op is not None
        at = seed.op.position
        window = range(reach(-1) + 1, reach(1))
        while at in window:
            ops = [op for position in window for op in self._free[position]]
            self._work -= _size(ops)
            if walls := [op.position for op in ops if op.writes_before(window.start)]:
                start = max((wall + 1 for wall in walls if wall <= at), default=window.start)
                window = range(start, min((w for w in walls if w >= at), default=window.stop))
                continue
            loop = find_loop(ops, window[-1], self.tile_size(seed, 0), seed, self.count > 0)
            if loop is None:
                return
            positions = [op.position for op in loop.body]
            # The region must see for itself that a sum starts from zeros.
            starts = (op.inputs[0].op for op, flow in loop.body.items() if flow.is_sum)
            zeros = (op for op in starts if op and Trait.CONSTANT in traits_of(op.func))
            positions += (op.position for op in zeros if op.position in window)
            searched, window = window, range(min(positions), max(positions) + 1)
            if window == searched:
                yield window, loop
                return

    def _goes_early(self, loop: Loop) -> bool:
        """Whether to take the gradients in forward. A head then runs once, but they take memory."""
        has_head = any(is_head(op, loop.size) for op in loop.body)
        if self._tightness > _EARLY_TIGHTNESS or not has_head:
            return False
        if loop.head and not self._has_budget:  # its tiles would add to the whole logits
            return False
        waiting = [(value.nbytes, axis) for value, axis in loop.inputs if value.requires_grad]
        has_weights = any(axis is None for _, axis in waiting)
        is_small = 2 * sum(size for size, _ in waiting) <= sum(value.nbytes for value in loop.inner)
        if not is_small or (has_weights and not self._has_room) or not find_early(loop):
            return False
        self._has_room &= not has_weights
        return True

    def _end_of_results(self, last: int) -> int:
        """The position after the nodes that only unpack the tuple which the one at `last` gives."""
        nodes, stop = self._survey.nodes, last + 1
        while (
            self._free.get(stop) == []
            and nodes[stop].target is operator.getitem
            and nodes[stop].all_input_nodes == [nodes[last]]
        ):
            stop += 1
        return stop

    def claim(self, window: range, loop: Loop, body: set[int]) -> bool:
        """Makes a region, unless the graph goes on to change a tensor that it would keep."""
        if self._survey.is_changed_later(window, body):
            return False
        weights = sum(value.numel for value, axis in loop.inputs if axis is None)
        sizes = self._sizes(weights)._replace(
            is_early=self._goes_early(loop), is_stretch=self.count > 0
        )
        least = 0
        if not self.count and any(map(_is_attention, loop.body)):
            # Each tile makes gradients for all the keys, however few queries it has.
            least = max(
                weights // 4, _FEWEST_QUERIES * loop.row_size * (loop.rows > _FEWEST_QUERIES)
            )
            sizes = sizes._replace(most=max(sizes.most, least))
        if self._has_budget:
            size = self.tile_size(max(loop.made, key=lambda value: value.numel), weights)
            if self.least and not self.count:  # nor would less beside what crosses its edge whole
                edge = sum(value.nbytes for value, axis in loop.inputs + loop.outputs if axis)
                inner = max(edge, sum(value.nbytes for value in loop.inner))
                size = max(size, loop.size * edge // (inner << self._tightness))
            size = max(size, least)
            # In whole rows, so that a smaller input never gets a larger tile than was planned for.
            most = max(1, size // loop.row_size) * loop.row_size
            sizes = sizes._replace(most=most, least=most if self.count else sizes.least)
        window = range(window.start, self._end_of_results(window[-1]))
        nodes = (self._survey.nodes[position] for position in window)
        names = tuple(node.name for node in nodes if not stays_outside(node))
        never_whole = sum(value.nbytes for value in loop.inner)
        self.regions.append(Candidate(Kind.TILE, names, (*sizes,), never_whole))
        for position in window:
            self._free.pop(position, None)
        return True
