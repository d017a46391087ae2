"""An effect outside the model happens once for each real call, and never in tracing or planning."""

import cProfile
import functools
import logging
import queue
import sys
import threading
import warnings

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx import CaptureError
from tests.helpers import Net, assert_same, frozen_cnn, image, step

say = functools.partial(print, flush=True)


@pytest.fixture
def check(rewrite, replay_everything):
    """Checks a model that does `effect`, of which `count` gives the total so far."""

    def run(effect, count, channels=3):
        def body(self, x):
            effect()
            return (x * 2).sin()[:, :3]

        model = nn.Sequential(nn.Conv2d(3, channels, 1), Net(body), frozen_cnn())
        x = image()
        lean = rewrite(model, x, budget="min")
        assert count() == 0
        for calls in (1, 2):
            found = step(lean, model, [x])
            assert count() == calls
        assert_same(found, step(model, model, [x]))
        assert rewrite.recomputed

    return run


@pytest.mark.parametrize(
    "effect",
    [lambda: print("a"), lambda: say("a"), lambda: sys.stdout.write("a\n")],
    ids=["print", "partial", "write"],
)
def test_printing(check, capsys, effect):
    lines = []

    def count():
        lines.extend(capsys.readouterr().out.splitlines())
        return len(lines)

    check(effect, count, channels=5)


def test_logging_that_is_switched_on_later(check):
    records, logger, handler = [], logging.Logger("model", logging.ERROR), logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)

    def count():
        logger.setLevel(logging.INFO)
        logger._cache.clear()
        return len(records)

    check(lambda: logger.info("a"), count)


def test_logging(check, log):
    logger = logging.getLogger("memsave_fx.model")
    check(lambda: logger.warning("a"), lambda: log.count("a"))


def test_warning(check):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = lambda: sum(str(warning.message) == "a" for warning in caught)
        check(lambda: warnings.warn("a", stacklevel=1), count)


def test_opening_a_file(check, tmp_path):
    def effect():
        with open(tmp_path / "log", "a") as file:
            file.write("a")

    check(effect, lambda: sum(len(path.read_text()) for path in tmp_path.iterdir()))


def test_writing_to_an_open_file(check, tmp_path):
    with open(tmp_path / "log", "w") as file:
        check(lambda: file.write("a"), file.tell)


def test_saving_with_torch(check, tmp_path):
    with open(tmp_path / "log", "wb") as file:
        torch.save(1, file)
        size = file.tell()
        check(lambda: torch.save(1, file), lambda: file.tell() / size - 1)


def test_effect_under_a_lock_whose_error_is_caught(check):
    items, lock = queue.Queue(), threading.Lock()

    def effect():
        with lock:
            try:
                items.put(1)
            except Exception:
                items.put(2)

    check(effect, items.qsize)


def test_root_with_an_effect_raises_and_leaves_the_profiler(capsys):
    with cProfile.Profile():
        profiler = sys.getprofile()
        with pytest.raises(CaptureError, match=r"prints at .*test_effects\.py"):
            memsave_fx.rewrite(Net(lambda _, x: print("a") or x), (image(),))
        assert sys.getprofile() is profiler
    print("b")
    assert capsys.readouterr().out == "b\n"
