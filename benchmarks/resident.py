"""The allocator's peak beside the growth of the process's resident memory, on Linux and a CPU.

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

from benchmarks.measure import METHODS, clear, prepare, step
from benchmarks.workloads import WORKLOADS, build
from memsave_fx.meter import peak_bytes


def resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def resident_growth(work: Callable[[], object]) -> int:
    """`work` stays on this thread, as training does: malloc gives any other a heap of its own."""
    samples, is_done = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not is_done.wait(0.002):
            samples.append(resident_bytes())

    threading.Thread(target=sample, daemon=True).start()
    work()
    is_done.set()
    return max(samples) - samples[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("method", help=f"eager, or one without a share:\n{METHODS}")
    args = parser.parse_args()
    load = build(args.workload, "cpu")
    run = load.model if args.method == "eager" else prepare(args.method, load, 0)
    allocated = peak_bytes(partial(step, load, run))
    clear(load)
    ctypes.CDLL(None).malloc_trim(0)  # or the next step would reuse the pages of this one
    growth = resident_growth(partial(step, load, run))
    print(f"allocator {allocated / 2**20:.0f} MiB, resident {growth / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
