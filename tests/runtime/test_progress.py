import io
import sys
import time

import pytest

from memsave_fx.runtime.progress import doing


@pytest.mark.parametrize(
    ("is_terminal", "after", "is_shown"), [(True, 0.01, True), (True, 60, False), (False, 0, False)]
)
def test_long_work_shows_on_a_terminal(monkeypatch, is_terminal, after, is_shown):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with doing("planning", after):
        for _ in range(500 if is_shown else 5):
            if not stream.getvalue():
                time.sleep(0.01)
    assert ("planning..." in stream.getvalue()) == is_shown
    assert stream.getvalue().endswith("\r\x1b[K") == is_shown
