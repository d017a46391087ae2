"""Batches of every length, with evaluation and generation between them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.models import language_model

WORDS = 2000


class Attending(nn.Module):
    """Its tensors grow with the length, with its square, and with the length plus a prefix."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS)
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(3))
        self.prefix = nn.Parameter(torch.randn(1, 7, 16))

    def forward(self, tokens):
        x = torch.cat([self.prefix.expand(tokens.shape[0], -1, -1), self.embed(tokens)], 1)
        for layer in self.layers:
            query, key, value = layer(x).chunk(3, -1)
            x = x + (query @ key.mT).softmax(-1) @ value.tanh()
        return F.cross_entropy(self.head(x[:, 7:-1]).flatten(0, 1), tokens[:, 1:].flatten())


def batch(length, size=4):
    return torch.randint(WORDS, (size, length))


def measure(model, work):
    model.zero_grad()
    return peak_bytes(work), [weight.grad for weight in model.parameters()]


def traces():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("budget", [None, 6 * 2**20, 0.6])
def test_a_bucket_of_lengths_is_planned_once(budget, planned, graphs):
    model = Attending()
    lean = torch.compile(model, backend="memsave", options={"budget": budget})
    for length in (90, 47, 110, 205):
        lean(batch(length)).backward()
    before, replays = (len(planned), traces()), {}
    for length in (210, 48, 111, 200, 41, 97):
        tokens = batch(length)
        most, expected = measure(model, lambda t=tokens: model(t).backward())
        peak, found = measure(model, lambda t=tokens: lean(t).backward())
        torch.testing.assert_close(found, expected)
        assert peak <= (budget if type(budget) is int else (budget or 1) * most)
        replays[length] = graphs[-1].code.count("recompute_") + graphs[-1].code.count("self.tiled")
    assert (len(planned), traces()) == before
    assert type(budget) is not int or replays[48] == 0 < replays[111] < replays[210]


@pytest.mark.slow
def test_a_length_that_cannot_fit_is_refused_with_a_minimum_that_works():
    model = Attending()
    train = memsave_fx.step(model, budget="1MiB")
    for length in (20, 24):
        train(batch(length))
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        train(batch(700))
    least = refusal.value.minimum
    train = memsave_fx.step(model, budget=least)
    train(tokens := batch(700))
    assert measure(model, lambda: train(tokens))[0] <= least


@pytest.mark.slow
def test_a_model_with_a_longest_length_and_a_smaller_last_batch():
    inner, places = Attending(), torch.arange(150)
    train = memsave_fx.step(lambda t: inner((t + places[: t.shape[1]]) % WORDS), budget="3MiB")
    for shape in (60, 4), (70, 4), (150, 4), (100, 3), (140, 4):
        train(tokens := batch(*shape))
        assert measure(inner, lambda t=tokens: train(t))[0] <= 3 * 2**20


@pytest.mark.parametrize("way_in", ["backend", "rewrite", "step"])
def test_evaluation_is_eager_until_its_logits_would_break_the_limit(way_in, graphs, loops):
    model, budget = Attending(), 4 * 2**20
    lean = {
        "backend": lambda: torch.compile(model, backend="memsave", options={"budget": budget}),
        "rewrite": lambda: memsave_fx.rewrite(model, (batch(50),), budget=budget),
        "step": lambda: memsave_fx.step(model, backward=False, budget=budget),
    }[way_in]()
    lean(batch(50)).backward()
    before = traces(), len(graphs)
    with torch.no_grad():
        for length in range(10, 22):
            assert torch.equal(lean(tokens := batch(length)), model(tokens))
    assert (traces(), len(graphs)) == before
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            torch.testing.assert_close(lean(tokens := batch(60, 16)), model(tokens))
            assert (
                peak_bytes(lambda t=tokens: lean(t))
                <= budget
                < peak_bytes(lambda t=tokens: model(t))
            )


def test_large_evaluations_leave_training_its_recompiles(graphs):
    def scaled(tokens, name):
        return model(tokens) * len(name)

    model = Attending()
    lean = torch.compile(scaled, backend="memsave", options={"budget": "4MiB"})
    with torch._dynamo.config.patch(recompile_limit=2):
        lean(batch(50), "a").backward()
        with torch.no_grad():
            for name in "bcdefg":
                lean(batch(60, 16), name)
        graphs.clear()
        lean(batch(50), "z").backward()
    assert graphs


def test_generating_between_steps_traces_nothing(graphs):
    model, budget = language_model(), 16 * 2**20
    model.compile(backend="memsave", options={"budget": budget})

    def train(length):
        tokens = torch.randint(3, 6000, (4, length))
        model.train()(input_ids=tokens, labels=tokens).loss.backward()

    train(100)
    before = traces()
    for shape in (2, 12), (1, 20), (3, 200):
        model.eval().generate(torch.randint(3, 6000, shape), max_new_tokens=4, use_cache=True)
    assert traces() == before
    graphs.clear()
    assert measure(model, lambda: train(100))[0] <= budget
    assert graphs
