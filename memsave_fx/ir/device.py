"""What a plan needs to know of a device. Time comes from sizes and speeds, so plans repeat."""

from __future__ import annotations

from typing import NamedTuple

from memsave_fx.ir.trace import Kernel

_RANDOM_PASSES = 8  # on a CPU, drawing numbers takes as long as so many passes over them
_INTERPRETING = 5000  # the Python of a loop over tiles, for each of its kernels and views


class Device(NamedTuple):
    """Times are in nanoseconds."""

    name: str
    bandwidth: float  # bytes in a nanosecond, which is GB/s
    flops: float  # operations in a nanosecond, of a matrix product in float32
    convolution_flops: float
    half_flops: float
    launch: int  # to start a kernel
    replay: int  # the Python that a replay adds, in both directions
    cache: int  # a kernel that touches no more bytes than this runs about twice as fast
    granule: int  # the allocator rounds sizes up to this
    tile: int  # the elements in a tile that suits it
    is_gpu: bool = False

    def time(self, kernel: Kernel) -> int:
        python = _INTERPRETING * kernel.is_interpreted
        if not kernel.moved:
            return kernel.repeats * (python + self.launch // 4)
        busy = kernel.moved / self.bandwidth
        if kernel.is_heavy and self.is_gpu:  # which computes while it waits for memory
            busy = max(busy, kernel.flops / self._speed(kernel))
        elif kernel.is_heavy:
            busy += kernel.flops / self._speed(kernel)
        elif kernel.is_random and not self.is_gpu:
            busy *= _RANDOM_PASSES
        elif kernel.moved <= self.cache * min(2, kernel.repeats):  # tiles reuse warm memory
            busy /= 2
        return kernel.repeats * (python + self.launch + int(busy))

    def _speed(self, kernel: Kernel) -> float:
        if kernel.is_half:
            return self.half_flops
        return self.convolution_flops if kernel.name.startswith("convolution") else self.flops

    def rounded(self, nbytes: int) -> int:
        return -(-nbytes // self.granule) * self.granule
