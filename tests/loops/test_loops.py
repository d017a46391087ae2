"""Whole training loops leave what the plain loop leaves, bit for bit."""

import os
import warnings
from collections import Counter

import pytest
import torch

import memsave_fx
from memsave_fx.machine.order import Gradients
from memsave_fx.ways.step import Step
from tests.helpers import assert_same
from tests.loops.programs import EARLY, FEATURES, draw, run


def check(program, folder):
    """Returns what became of the gradients, or None if the limit was refused."""
    torch.compiler.reset()
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "memsave leaves a graph")
        expected, _ = run(program)
        try:
            found, call = run(program, folder)
        except memsave_fx.BudgetError:
            assert program.limit in ("share", "bytes"), program
            return None
        except Exception as error:
            error.add_note(str(program))
            raise
    try:
        assert_same(found, expected)
    except AssertionError as error:
        error.add_note(str(program))
        raise
    updater = call.fitter.updater if isinstance(call, Step) else None
    return updater.order.gradients if updater and not updater.obstacle else Gradients.KEPT


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_uncaptured_loops(stride, tmp_path, remade):
    alone = len(EARLY) * len(FEATURES)
    seeds = (*range(alone), *range(alone, alone + len(FEATURES), 3))[::stride]
    orders = Counter(check(draw(seed, 0), tmp_path) for seed in seeds)
    assert orders.keys() >= set(Gradients)
    assert orders[None] < orders.total() / 5
    assert remade


def test_captured_loops(tmp_path, graphs):
    for seed in range(0, 5 * len(FEATURES), 37):
        check(draw(seed, 1), tmp_path)
    assert any("recompute" in graph.code for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(int(os.environ.get("LOOP_TURNS", "8"))))
def test_many_loops(turn, tmp_path, graphs):
    """Each turn has a program for every feature."""
    start = turn * len(FEATURES)
    for seed in range(start, start + len(FEATURES)):
        check(draw(seed, 0.25), tmp_path)
    assert graphs
