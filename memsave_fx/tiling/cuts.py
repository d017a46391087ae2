"""Cutting a long stretch of layers into parts, each with a loop of its own.

Backward remakes a tile of the whole stretch, and holds all that its layers save. In parts it holds
only one part's share of that, beside the whole tensors that cross the cuts. So fewer tiles reach
the same peak, and the same kernels run fewer times.
"""

from __future__ import annotations

from itertools import accumulate, pairwise

from memsave_fx.ir.trace import totals
from memsave_fx.tiling.loop import Loop

_MOST_PARTS = 16
_WORTH = 0.8  # of the bytes, to which further parts must lower them


def cut(loop: Loop, window: range, share: float) -> list[range]:
    """The parts of `window` that hold the least, if a tile has such a `share` of the rows."""
    start, count = window.start, len(window)
    lives, saves = [], [0] * count
    ends = dict.fromkeys((value.root for value in loop.made), 0)
    for value in loop.made:
        ends[value.root] = max(value.last_read, ends[value.root])
    for value, end in ends.items():
        if value.op and value.op.position in window:
            lives.append((value.op.position + 1 - start, end - start, value.nbytes))
            saves[value.op.position - start] += value.nbytes * value.is_saved
    crossing, saved = totals(lives, count), [0, *accumulate(saves)]  # just before each node
    # A node that has no kernel, or that works in place, belongs with the one before it.
    places = sorted({op.position - start for op in loop.body if not op.overwrites} - {0})

    def narrowest(middle: float, reach: float) -> int | None:
        near = (at for at in places if abs(saved[at] - middle) < reach)
        return min(near, key=lambda at: (crossing[at], abs(saved[at] - middle)), default=None)

    def held(cuts: list[int]) -> float:
        whole = [crossing[at] for at in cuts]
        largest = max(saved[stop] - saved[first] for first, stop in pairwise((0, *cuts, count)))
        return sum(whole) + max(whole, default=0) + share * largest  # one of them has a gradient

    best: list[int] = []
    for parts in range(2, _MOST_PARTS + 1):
        size = saved[-1] / parts
        cuts = [at for part in range(1, parts) if (at := narrowest(part * size, size / 2))]
        if held(cuts) < _WORTH * held(best):
            best = cuts
    return [window[first:stop] for first, stop in pairwise((0, *best, count))]
