"""One line on a terminal that says what is being done, and for how long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator


@contextlib.contextmanager
def doing(work: str) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def show() -> None:
        while not done.is_set():
            seconds = time.monotonic() - start
            print(f"\r\x1b[K{work}... {seconds:.0f} s", end="", file=sys.stderr, flush=True)
            done.wait(1)
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
