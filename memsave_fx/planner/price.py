"""How memory is traded for time when there is no budget. Swaps, tiles and replays all pay this."""

from __future__ import annotations

from memsave_fx.ir.device import Device

_WORTH_OF_TIME = 0.7  # 1% of the step's time must buy 0.7% of the peak
# Products are so quick on a GPU that passes over memory would otherwise add a third to a step.
_SPARE_TIME, _WORTH_BEYOND = 0.10, 3.5


def price(peak: float, extra_time: float, device: Device) -> float:
    """Both are shares of the step's own. The choice with the lowest price is taken."""
    beyond = max(0, extra_time - _SPARE_TIME) * device.is_gpu
    return peak + _WORTH_OF_TIME * (extra_time - beyond) + _WORTH_BEYOND * beyond
