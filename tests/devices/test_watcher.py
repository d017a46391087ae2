"""The thread that gives freed pages back."""

import time

from memsave_fx.devices import memory


def test_it_outlasts_a_step_in_which_memory_stands_still(monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_SECONDS", 0.3)
    monkeypatch.setattr(memory.Host, "held", lambda _: 0)
    host = memory.Host()
    with host.bounded(2**40):
        time.sleep(1)
        assert host._watcher.is_alive()
    host._watcher.join(10)
    assert not host._watcher.is_alive()
