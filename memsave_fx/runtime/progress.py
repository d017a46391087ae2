"""One line on a terminal that says what is being done, and for how long."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_line = threading.Lock()


@contextlib.contextmanager
def doing(work: str, after: float = 0) -> Iterator[None]:
    """Shows nothing for the first `after` seconds, or while other work has the line."""
    if not (sys.stderr and sys.stderr.isatty() and _line.acquire(blocking=False)):
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def show() -> None:
        if after and done.wait(after):
            return
        while True:
            seconds = time.monotonic() - start
            print(f"\r\x1b[K{work}... {seconds:.0f} s", end="", file=sys.stderr, flush=True)
            if done.wait(1):
                break
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    ticker = threading.Thread(target=show)
    ticker.start()
    try:
        yield
    finally:
        done.set()
        ticker.join()
        _line.release()
