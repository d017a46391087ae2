"""Printing a peak, for the examples."""

from collections.abc import Callable

from memsave_fx.meter import peak_bytes


def print_peak(name: str, work: Callable[[], object]) -> None:
    print(f"{name:24} peak {peak_bytes(work) / 2**20:7.0f} MiB", flush=True)
