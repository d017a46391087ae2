"""Which of the plans that were made for other sizes will serve a call.

Every plan is right at any size, so sizes need only be near enough for it to be good, and for its
budget to hold.
"""

from __future__ import annotations

from collections.abc import Sequence

from memsave_fx.options import Options

_NEAR = 0.75
_FAR = 8
_MOST_SPREAD = 1.5  # between the lengths of one call, each as a multiple of the planned one


def reach_of(options: Options) -> tuple[float, float]:
    """The least and the most that a size may be, as a multiple of the size that was planned for."""
    budget = options.budget
    if options.compiler == "inductor":
        return 1, 1  # its kernels, and the choice of layout, are for exact sizes
    if budget is None:
        return 1 / _FAR, _FAR
    return (1, 1) if budget.share is not None else (_NEAR if budget.is_limit else 1 / _FAR, 1)


def is_within(sizes: Sequence[int], planned: Sequence[int], reach: Sequence[float]) -> bool:
    least, most = reach
    return all(least * b <= a <= most * b for a, b in zip(sizes, planned, strict=False))


def is_in_span(
    lengths: Sequence[int], planned: Sequence[int], span: Sequence[float], is_share: bool
) -> bool:
    """The longest decides what fits, and the shortest what a share of eager's peak is."""
    scales = [a / b for a, b in zip(lengths, planned, strict=True)]
    least = min(scales) if is_share else max(scales)
    return span[0] <= least and max(scales) <= min(span[1], _MOST_SPREAD * min(scales))
