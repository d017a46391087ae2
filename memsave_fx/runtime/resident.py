"""With no budget, keeping the resident memory of a step on a CPU under what eager's tensors take.

The C library reuses few of the blocks that a plan frees early, so they would stay resident.
"""

from __future__ import annotations

import torch

from memsave_fx.compat import private
from memsave_fx.devices.memory import Host

_LEAST_SAVED = 2**26  # bytes. Less than that is lost among the pages of plans and libraries.
_host = Host()  # apart from the one that holds `memory`


class ResidentCeiling:
    def __init__(self) -> None:
        self._start = 0  # what was resident before the first step
        self._eager = self._saved = 0

    def set(self, peak: int, eager: int) -> None:
        """For steps with these peaks, from now on."""
        self._eager = eager
        self._saved = eager - peak
        self.renew()

    def renew(self) -> None:
        """Call it before each step."""
        self._start = self._start or _host.held()
        is_elsewhere = torch.cuda.is_initialized() or private.active_fake_mode()
        if self._saved >= _LEAST_SAVED and not is_elsewhere:
            mark = self._start + self._eager - self._saved // 8  # as the thread may come late
            # What stays for good, such as an optimizer's state, lifts memory over the mark. The
            # second figure then keeps pages from being given back all the time.
            _host.give_back_above(mark, self._saved // 2)
