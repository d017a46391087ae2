import gc
import logging
import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ["MEMSAVE_CACHE_DIR"] = ""

import pytest
import torch

pytest.register_assert_rewrite("tests.helpers")

from memsave_fx.compat.private import is_fake
from memsave_fx.devices import checks
from memsave_fx.planner.evict import Facts
from memsave_fx.planner.levels import Levels
from memsave_fx.planner.online_limit import OnlineLimit
from memsave_fx.planner.simulate import simulate
from memsave_fx.runtime import evicting, runner
from memsave_fx.runtime.runner import Runner
from memsave_fx.tiling.tiles import TileLoop
from tests.helpers import Evicting, WayIn

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all of torch and its samples


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    checks._passed.clear()
    checks.raise_late_failure(waits=True)
    gc.collect()
    gc.freeze()  # and all the caches that earlier tests have filled


@pytest.fixture
def graphs(monkeypatch):
    """Every rewritten graph that has run, so that a test can assert that the rewrite happened."""
    ran, run = [], Runner.run

    def recording(self, plan, inputs):
        ran.append(self.module(plan))
        return run(self, plan, inputs)

    monkeypatch.setattr(Runner, "run", recording)
    return ran


@pytest.fixture
def planned(monkeypatch):
    """The result of every run of the compiler."""
    results, plan_graph = [], runner.plan_graph

    def recording(*args):
        results.append(plan_graph(*args))
        return results[-1]

    monkeypatch.setattr(runner, "plan_graph", recording)
    return results


@pytest.fixture
def log():
    lines, logger, handler = [], logging.getLogger("memsave_fx"), logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.setLevel(logging.NOTSET)
    logger.removeHandler(handler)


@pytest.fixture
def remade(monkeypatch):
    """The name of every kernel that the evicting tape has replayed."""
    names, rerun = [], evicting.EvictingTape._rerun

    def recording(self, call, /, *args, **kwargs):
        names.append(call.forecast.kernel.name)
        return rerun(self, call, *args, **kwargs)

    monkeypatch.setattr(evicting.EvictingTape, "_rerun", recording)
    return names


@pytest.fixture
def followed(monkeypatch):
    """Every kernel that the evicting tape has seen."""
    seen, run = [], evicting.EvictingTape._run
    monkeypatch.setattr(evicting.EvictingTape, "_run", lambda *a: seen.append(str(a[1])) or run(*a))
    return seen


@pytest.fixture
def evict_everything(remade, monkeypatch):
    """A way in that evicts all that it can at every kernel, however small."""
    monkeypatch.setattr(evicting, "_TINY", 0)
    monkeypatch.setattr(OnlineLimit, "target", 0)
    return Evicting(remade)


@pytest.fixture
def loops(monkeypatch):
    """Every loop over tiles that has run on real tensors."""
    ran, run = [], TileLoop.run

    def recording(self, tensors):
        if not any(map(is_fake, tensors.values())):
            ran.append(self)
        return run(self, tensors)

    monkeypatch.setattr(TileLoop, "run", recording)
    return ran


@pytest.fixture(params=["backend", "rewrite"])
def way(request, graphs):
    return WayIn(request.param, graphs)


@pytest.fixture
def backend(graphs):
    return WayIn("backend", graphs)


@pytest.fixture
def rewrite(graphs):
    return WayIn("rewrite", graphs)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield request.param


@pytest.fixture
def replay_everything(monkeypatch):
    """Makes `budget="min"` replay all that it may, even tensors too small to be worth it."""

    def leanest(self):
        problem = self._untiled.problem
        gone, schedule = Facts(problem, allow_heavy=True).replayable, {}

        def gather(value, reaches):
            if value in gone and value.rank >= reaches.get(value.op, value).rank:
                if value.op not in reaches:
                    for source in value.op.sources:
                        gather(source, reaches)
                reaches[value.op] = value

        for index, need in enumerate(problem.needs):
            gather(need.value, reaches := {})
            schedule[index] = sorted(reaches.values(), key=lambda value: value.op.index)
            gone -= {v for r in schedule[index] for v in r.op.values if v.rank <= r.rank}
        return simulate(problem, schedule)

    monkeypatch.setattr(Levels, "leanest", leanest)
