"""The allocator's peak beside what malloc lends and what is resident, on Linux and a CPU.

Give each method a process of its own: python -m benchmarks.resident resnet101 memsave
"""

from __future__ import annotations

import argparse
import ctypes
import re
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.catalog import WORKLOADS, build
from benchmarks.measure import METHODS, clear, prepare, step
from memsave_fx.meter import peak_bytes

_FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class _Mallinfo(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_size_t) for name in _FIELDS.split())


def lent_bytes() -> int:
    """All that malloc has handed out, to torch or to anything else. Needs glibc 2.33."""
    info = ctypes.CFUNCTYPE(_Mallinfo)(("mallinfo2", ctypes.CDLL(None)))()
    return info.uordblks + info.hblkhd


def resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def growths(work: Callable[[], object], *gauges: Callable[[], int]) -> list[int]:
    """`work` stays on this thread, as training does: malloc gives any other a heap of its own."""
    samples, is_done = [[gauge() for gauge in gauges]], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.002):
            samples.append([gauge() for gauge in gauges])

    threading.Thread(target=sample, daemon=True).start()
    work()
    is_done.set()
    return [max(values) - values[0] for values in zip(*samples, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("method", help=f"eager, or one without a share:\n{METHODS}")
    args = parser.parse_args()
    load = build(args.workload, "cpu")
    run = load.model if args.method == "eager" else prepare(args.method, load, 0)
    work = partial(step, load, run)
    work()
    clear(load)
    allocated = peak_bytes(work)
    clear(load)
    ctypes.CDLL(None).malloc_trim(0)  # or the next step would reuse the pages of this one
    sizes = allocated, *growths(work, lent_bytes, resident_bytes)
    for name, size in zip(("allocator", "malloc", "resident"), sizes, strict=True):
        print(f"{name:10}{size / 2**20:6.0f} MiB")


if __name__ == "__main__":
    main()
