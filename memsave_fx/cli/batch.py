"""The largest batch that fits a budget, in few trials, as each one takes a whole plan."""

from __future__ import annotations

from collections.abc import Callable

_MOST = 2**30


def largest_batch(peak_at: Callable[[int], int], budget: int, start: int) -> int:
    """A size whose peak is within `budget` while that of the next is not; 0 if none is."""
    fits, fails, trials, batch = 0, _MOST + 1, list[tuple[int, int]](), start
    while fails - fits > 1:
        trials.append((batch, peak := peak_at(batch)))
        fits, fails = (batch, fails) if peak <= budget else (fits, batch)
        # The peak is nearly a straight line. Where it is not, every third trial halves the range.
        other, other_peak = trials[-2] if len(trials) > 1 else (0, 0)
        slope = (peak - other_peak) / (batch - other)
        if slope > 0 and (len(trials) < 6 or len(trials) % 3):
            batch += int((budget - peak) // slope)
        else:
            batch = min((fits + fails) // 2, 8 * max(fits, 1))
        batch = max(fits + 1, min(fails - 1, batch))
    return fits
