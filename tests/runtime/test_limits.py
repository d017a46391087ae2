"""On seeded programs and runs of calls, a limit holds, is refused, or is said to be broken."""

import os
import random
import warnings

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import assert_same

WIDTH = 32
ACTIVATIONS = nn.Tanh, nn.GELU, nn.ReLU, nn.SiLU


class Program(nn.Module):
    """Stacks of layers that are captured, follow a break, are not captured, or may repeat."""

    def __init__(self, rng):
        super().__init__()
        self.kinds = rng.choices(["captured", "break", "uncaptured", "repeated"], k=3)
        self.stacks = nn.ModuleList(self.stack(rng) for _ in self.kinds)

    @staticmethod
    def stack(rng):
        pairs = ((nn.Linear(WIDTH, WIDTH), rng.choice(ACTIVATIONS)()) for _ in range(5))
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    def part(self, index, h, turns):
        kind, stack = self.kinds[index], self.stacks[index]
        if kind == "break":
            torch._dynamo.graph_break()
        if kind == "uncaptured":
            return repeat(stack, h, 1)
        return repeat(stack, h, turns) if kind == "repeated" else h + stack(h)

    def forward(self, x, turns):
        h = self.part(2, self.part(1, self.part(0, x, turns), turns), turns)
        return h.square().mean()


@torch.compiler.disable
def repeat(stack, h, turns):
    for _ in range(int(turns)):
        h = stack(h)
    return h


def trainer(way, model, **options):
    options["skip"] = "tile"  # which rounds otherwise
    if way == "step":
        return memsave_fx.step(model, **options)
    if way == "caller":
        lean = memsave_fx.step(model, backward=False, **options)
    else:
        lean = torch.compile(model, backend="memsave", options=options)
    return lambda *batch: lean(*batch).backward()


def measure(model, train, batch):
    """The peak, the gradients, and what memsave has said."""
    model.zero_grad()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        peak = peak_bytes(lambda: train(*batch))
    texts = [str(warning.message) for warning in said if "memsave" in str(warning.message)]
    return peak, [weight.grad for weight in model.parameters()], texts


def draw(seed):
    rng = random.Random(seed)
    model = Program(rng)
    batches = [(torch.randn(rng.choice([1000, 1024, 1400]), WIDTH), torch.tensor(1)) for _ in "ab"]
    batches.append((batches[0][0], torch.tensor(3)))
    eager = [measure(model, lambda *batch: model(*batch).backward(), each) for each in batches]
    return rng, ["backend", "step", "caller"][seed % 3], model, batches, eager


def seeds(quick):
    many = range(quick, int(os.environ.get("LIMIT_SEEDS", "18")))
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in many)]


@pytest.mark.parametrize("seed", seeds(3))
def test_a_limit_holds_on_every_call_path_and_size(seed):
    rng, way, model, batches, eager = draw(seed)
    budget = int(rng.choice([0.5, 0.7, 1.05, 3]) * eager[0][0])
    train, highest, held = trainer(way, model, budget=budget), budget, 0
    for index in (0, 0, 0, 1, 1, 2, 0, 2):
        most, expected, _ = eager[index]
        try:
            peak, found, said = measure(model, train, batches[index])
        except memsave_fx.BudgetError as error:
            assert budget < error.minimum <= most
            assert all(weight.grad is None for weight in model.parameters())
            continue
        assert_same(found, expected)
        assert peak <= highest or any("over the budget" in text for text in said)
        highest = max(highest, peak)
        held += peak <= budget
    assert held >= 5


@pytest.mark.parametrize("seed", seeds(2))
def test_a_minimum_works_and_min_is_no_worse_than_no_budget(seed):
    _, way, model, (batch, *_), ((most, expected, _), *_) = draw(seed)
    model.zero_grad()
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        trainer(way, model, budget="20KiB")(*batch)
    least = refusal.value.minimum
    assert least <= most
    peaks = {}
    for budget in (least, "min", None):
        train = trainer(way, model, budget=budget)
        for _ in range(3):
            peaks[budget], found, said = measure(model, train, batch)
            assert_same(found, expected)
            assert not said and peaks[budget] <= (least if budget == least else most)
    assert peaks["min"] <= peaks[None]
