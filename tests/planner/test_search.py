"""The planner against brute force, on graphs small enough to try every set of kept values."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from memsave_fx.devices.speeds import CPU
from memsave_fx.planner.evict import Effort
from memsave_fx.planner.ladder import Ladder
from memsave_fx.planner.problem import Problem, Surroundings
from memsave_fx.planner.simulate import simulate
from memsave_fx.planner.wiring import wire
from tests.helpers import image, trace_of


class Graph(nn.Module):
    """Linear layers of random widths, each fed by one or two of the values before it."""

    def __init__(self, seed, size=8):
        super().__init__()
        rng, widths = random.Random(seed), [16]
        self.wires, self.layers = [], nn.ModuleList()
        for n in range(1, size + 1):
            self.wires.append([n - 1] + [rng.randrange(n)] * (rng.random() < 0.3))
            widths.append(rng.choice([16, 32, 64]))
            self.layers.append(nn.Linear(sum(widths[i] for i in self.wires[-1]), widths[-1]))

    def forward(self, x):
        values = [x]
        for wires, layer in zip(self.wires, self.layers, strict=True):
            given = [values[i] for i in wires]
            values.append(layer(torch.cat(given, 1) if len(given) > 1 else given[0]))
        return values[-1].sum()


def problem_of(seed):
    return Problem(trace_of(Graph(seed), image(4096, 16)), CPU, True, Surroundings())


def every_plan(problem):
    """For each set of values kept from the forward pass, replays each of the others once."""
    made = [value for value in problem.values if value.op and value.nbytes > 4]
    for flags in itertools.product((False, True), repeat=len(made)):
        gone, schedule = set(itertools.compress(made, flags)), {}

        def make(value, replays, gone=gone):
            if value in gone:
                gone.remove(value)
                for source in value.op.sources:
                    make(source, replays)
                replays.append(value)

        for index, need in enumerate(problem.needs):
            make(need.value, schedule.setdefault(index, []))
        yield simulate(problem, schedule)


@pytest.mark.parametrize("seed", range(12))
def test_is_near_the_best_plan_that_replays_nothing_twice(seed):
    problem = problem_of(seed)
    ladder, plans = Ladder(problem, Effort()), list(every_plan(problem))
    assert [*ladder.rungs()][-1].peak <= 1.001 * min(plan.peak for plan in plans) < ladder.top.peak
    gaps = [
        next(rung for rung in ladder.rungs() if rung.peak <= budget).time
        - min(plan.time for plan in plans if plan.peak <= budget)
        for budget in {int(1.001 * plan.peak) for plan in plans}
    ]
    # One layer is about 4% of these steps.
    assert max(gaps) <= 0.11 * problem.cost
    assert sum(gaps) / len(gaps) <= 0.02 * problem.cost


@pytest.mark.parametrize("seed", range(3))
def test_rungs_descend_and_repeat(seed):
    first, second = (
        [plan.peak for plan in Ladder(problem_of(seed), Effort()).rungs()] for _ in range(2)
    )
    assert first == second == sorted(set(first), reverse=True)


def test_empty_schedule_is_the_observed_step():
    problem = problem_of(0)
    assert simulate(problem, {}).peak == problem.trace.peak


def test_a_replay_goes_on_through_all_the_tensors_that_are_saved_together():
    attend = lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sin()
    trace = trace_of(attend, image(2, 2, 64, 16))
    first, second, *_ = (s.saves[0] for s in trace.storages if s.saves and not s.is_external)
    first.time = second.time = max(first.time, second.time)  # as a loop over tiles saves its inputs
    problem = Problem(trace, CPU, True, Surroundings())
    early = [value for value in problem.values if value.is_early]
    assert len({value.rank for value in early}) < len(early)
    for reach in early:
        (site,) = (site for site in wire(simulate(problem, {0: [reach]})) if site.replays)
        assert max(site.inner) < site.replays[0].stop
