"""An effect outside the model happens once for each real call, and never in tracing or planning."""

import contextvars
import cProfile
import functools
import gc
import itertools
import logging
import os
import queue
import random
import sys
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx import CaptureError
from memsave_fx.trace.snapshot import preserved
from tests import models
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


def test_a_callback_of_the_collector_is_not_the_models_doing(rewrite):
    def body(_, x):
        return x.relu() * len([[] for _ in range(5000)])

    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        rewrite(Net(body), image())
    finally:
        gc.callbacks.pop()


def count_in_place(array):
    array[0] += 1
    return float(array[0])


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: np.zeros(3), count_in_place),
        (lambda: np.zeros(2**18), count_in_place),
        (lambda: random.Random(0), lambda own: own.random()),
        (lambda: np.random.default_rng(0), lambda own: own.random()),
        (lambda: np.random.RandomState(0), lambda own: own.rand()),
        (lambda: itertools.count(1), next),
        (lambda: (number for number in range(1, 99)), next),
        (torch.Generator, lambda own: torch.rand((), generator=own.manual_seed(3))),
    ],
    ids=["array", "large_array", "python", "numpy", "legacy", "count", "generator", "seeded"],
)
def test_state_inside_a_compiled_object(make, read, rewrite, replay_everything):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.held = make()

        def forward(self, x):
            return (x * read(self.held)).sin()

    cnn, x = frozen_cnn(), image()
    model, twin = nn.Sequential(Stateful(), cnn), nn.Sequential(Stateful(), cnn)
    lean = rewrite(model, x, budget="min")
    for _ in range(3):
        assert_same(step(lean, model, [x]), step(twin, twin, [x]))
    assert rewrite.recomputed


def test_an_array_that_is_written_between_steps(rewrite):
    model, x = Net(lambda m, x: m.cnn(x * float(m.scale[0])), cnn=frozen_cnn()), image()
    model.scale = np.ones(1)
    lean = rewrite(model, x)
    for model.scale[0] in (1, 2):
        assert_same(step(lean, model, [x]), step(model, model, [x]))


def test_text_of_a_computed_value_is_only_for_an_assertion(rewrite):
    def checked(_, x):
        torch._assert(x.size(1) == 3, f"There are {x.size(1)} channels")
        return x.relu()

    rewrite(Net(checked), image())
    with pytest.raises(CaptureError, match="makes text"):
        rewrite(Net(lambda _, x: x * (f"{x.dtype}" == "torch.float32")), image())


TICKS = itertools.count(1)


def tick():
    return next(TICKS)


def count_in_a_module(x):
    models.calls += 1
    return x * models.calls


@pytest.mark.parametrize("function", [lambda x: x * tick(), count_in_a_module])
def test_state_that_a_helper_reaches(function, rewrite, monkeypatch):
    class Calling(nn.Module):
        def forward(self, x):
            return function(x)

    monkeypatch.setattr(models, "calls", 0, raising=False)
    lean = rewrite(nn.Sequential(Calling(), nn.ReLU()), torch.ones(()))
    assert [int(lean(torch.ones((), requires_grad=True))) for _ in range(3)] == [1, 2, 3]


def test_an_array_that_no_code_names_is_left_alone():
    model = nn.Linear(4, 4)
    model.examples = np.zeros(3)
    with preserved(model):
        model.examples[0] = 1  # as by another thread
    assert model.examples[0] == 1


def test_the_first_call_may_be_profiled_with_stacks(graphs):
    lean = memsave_fx.rewrite(frozen_cnn())
    with torch.profiler.profile(with_stack=True) as seen:
        lean(image()).sum().backward()
    assert graphs and any(event.name == "aten::convolution" for event in seen.events())


SCALE = contextvars.ContextVar("scale", default=2)


@functools.cache
def ramp(size):
    return torch.arange(size)


def same_mask_twice(_, x):
    state = torch.get_rng_state()
    first = F.dropout(x)
    torch.set_rng_state(state)
    return first + F.dropout(x)


def forked(_, x):
    with torch.random.fork_rng(devices=[]):
        return F.dropout(x)


def checkpoints_in_a_loop(_, x):
    for factor in (1, 2):
        x = x + checkpoint(lambda x: x * factor, x, use_reentrant=False)  # noqa: B023
    return x


def recovering(_, x):
    try:
        return x * torch.linalg.cholesky(-x.square().mean().view(1, 1))
    except RuntimeError:
        return x


UNTRACEABLE = {
    "cache": lambda _, x: x * ramp(1),
    "context": lambda _, x: x * SCALE.get(),
    "environment": lambda _, x: x * len(os.environ["PATH"]),
} | {f.__name__: f for f in (same_mask_twice, forked, checkpoints_in_a_loop, recovering)}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_graph_cannot_hold_stays_opaque(name, rewrite):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), Net(UNTRACEABLE[name]), frozen_cnn())
    lean = rewrite.check(model, image(), swaps={"relu_bitmask"})
    assert [node.target for node in lean.graph.find_nodes(op="call_module")] == ["1"]
    assert type(ramp(1)) is torch.Tensor
