"""Which plan serves a call whose sizes have none of their own.

Every plan is right at any size, so sizes need only be near enough for it to be good, and for its
budget to hold. No size is extrapolated: a plan holds a limit for inputs up to those that it traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from memsave_fx.options import Options

_NEAR = 0.75
_FAR = 8
_LONG = 1 / 4  # of the largest open size. A smaller one, such as the batch's, counts as no length.
_ALWAYS_LONG = 512  # as a graph's nodes are, beside its edges


class Bucket(NamedTuple):
    """Of the open sizes of a graph. One plan, which is traced at the top, serves all of it."""

    tops: tuple[int, ...]
    bottoms: tuple[int, ...] | None  # for a share, which is of eager's peak there


def bucket_of(sizes: Sequence[int], options: Options) -> Bucket | None:
    """Under a limit. A single length has two buckets for each doubling, and otherwise four."""
    budget = options.budget
    if not sizes or not budget or not budget.is_limit or options.compiler == "inductor":
        return None
    lengths = {size for size in sizes if size >= min(_LONG * max(sizes), _ALWAYS_LONG)}
    bits = 2 if len(lengths) == 1 and budget.share is None else 3
    widths = [
        1 << max(0, (size - 1).bit_length() - bits) if size in lengths else 1 for size in sizes
    ]
    tops = tuple(-(-size // width) * width for size, width in zip(sizes, widths, strict=True))
    bottoms = tuple(top - width + 1 for top, width in zip(tops, widths, strict=True))
    return Bucket(tops, None if budget.share is None else bottoms)


def is_near(sizes: Sequence[int], planned: Sequence[int], options: Options) -> bool:
    budget = options.budget
    # Inductor's kernels, and the choice of layout, are for exact sizes.
    if options.compiler == "inductor" or (budget and budget.share is not None):
        return sizes == planned
    least = _NEAR if budget and budget.is_limit else 1 / _FAR
    most = 1 if budget else _FAR
    return all(least * b <= a <= most * b for a, b in zip(sizes, planned, strict=False))
