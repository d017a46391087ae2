"""What changes from step to step without changing the memory is planned only once."""

import copy

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.planner import evict
from tests.helpers import Net, assert_same, step


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU()))
        self.layers = nn.Sequential(*layers)

    def forward(self, x, number):
        return (self.layers(x * number) / (1 + number)).square().mean()


@pytest.mark.parametrize("numbers", [range(2, 8), [0.5 + n for n in range(6)]])
def test_a_changing_number(way, planned, numbers):
    model, x = Scaled(), torch.randn(512, 64)
    eager, lean = copy.deepcopy(model), way(model, x, numbers[0], budget="80%")
    counts = []
    for number in numbers:
        assert_same(step(lean, model, (x, number)), step(eager, eager, (x, number)))
        counts.append(len(planned))
    assert way.recomputed
    assert counts[1] == counts[-1] <= 2  # Dynamo takes the first value for a constant


def test_a_flipping_branch(backend, planned):
    def body(m, x):
        y = m.first(x)
        return (m.left(y) if x[0, 0] > 0 else m.right(y)).square().mean()

    model = Net(body, first=Scaled().layers, left=Scaled().layers, right=Scaled().layers[:4])
    eager, lean, x = copy.deepcopy(model), backend(model, budget="85%"), torch.randn(512, 64)
    counts = []
    for _ in range(6):
        x = -x
        assert_same(step(lean, model, (x,)), step(eager, eager, (x,)))
        counts.append(len(planned))
    assert backend.recomputed
    assert counts[2] == counts[-1]


def test_a_search_that_is_cut_short_keeps_its_best_plan_and_says_so(rewrite, monkeypatch):
    layers = (layer for _ in range(30) for layer in (nn.Linear(64, 64), nn.GELU()))
    model = Net(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*layers))
    x = torch.randn(512, 64)
    whole = memsave_fx.explain(model, (x,), capture="rewrite", budget="min")
    monkeypatch.setattr(evict, "MAX_WORK", 1500)
    short = memsave_fx.explain(model, (x,), capture="rewrite", budget="min")
    assert whole.peak < short.peak < short.eager_peak
    assert "limit of work" in " ".join(short.notes)
    assert not whole.notes
    with pytest.warns(UserWarning, match="limit of work"):
        rewrite.check(model, x, budget="min")
