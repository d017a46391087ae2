"""The user's own checkpoints are a ceiling."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same, products, step, step_peak
from tests.models import language_model

KINDS = {
    "plain": lambda block: Net(
        lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block
    ),
    "reentrant": lambda block: Net(
        lambda m, x: checkpoint(m.block, x, use_reentrant=True), block=block
    ),
    "wrapper": checkpoint_wrapper,
}


def checkpointed(kind="plain", count=3, middle=nn.Dropout):
    def layers():
        return nn.Linear(32, 128), nn.GELU(), middle(), nn.Linear(128, 32), nn.Tanh()

    blocks = (KINDS[kind](nn.Sequential(*layers(), *layers())) for _ in range(count))
    model = Net(lambda m, x: m.blocks(x).square().mean(), blocks=nn.Sequential(*blocks))
    return model, torch.randn(512, 32, requires_grad=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_roomy_budget_recomputes_less_and_peaks_no_higher(kind, backend):
    model, x = checkpointed(kind)
    lean = backend.check(model, x, budget="1GiB")
    assert products(lean, x) < products(model, x)
    assert step_peak(lean, model, x) <= step_peak(model, model, x)


@pytest.mark.parametrize("budget", [None, 0.7])
def test_it_plans_inside_them(budget, backend):
    model, x = checkpointed(count=1)
    lean = backend.check(model, x, budget=budget)
    assert step_peak(lean, model, x) <= (budget or 0.9) * step_peak(model, model, x)


def test_nested_checkpoints(backend):
    inner, x = checkpointed(count=2)
    model = KINDS["plain"](inner)
    lean = backend.check(model, x, budget="1GiB")
    assert products(lean, x) < products(model, x)
    assert step_peak(lean, model, x) <= step_peak(model, model, x)


def test_one_that_moves_running_statistics_twice_stays_closed(backend):
    model, x = checkpointed(middle=partial(nn.BatchNorm1d, 128, track_running_stats=True))
    lean = backend(model, x, budget="1GiB")
    eager = copy.deepcopy(model)
    found, expected = step(lean, model, [x]), step(eager, eager, [x])
    assert_same(found["gradients"], expected["gradients"])
    means = [name for name in expected["buffers"] if "mean" in name]
    assert_same(*([result["buffers"][name] for name in means] for result in (found, expected)))
    assert "user_checkpoint" in backend.graphs[-1].code


@pytest.mark.slow
def test_the_ceiling_holds_in_a_step_of_several_graphs(graphs):
    model, x = checkpointed(count=6)

    def loss():
        first = model(x)
        torch._dynamo.graph_break()
        return first * 2

    most = peak_bytes(lambda: loss().backward())
    lean = memsave_fx.step(loss, budget="1GiB")
    for _ in range(2):
        model.zero_grad()
        x.grad = None
        peak = peak_bytes(lean)
    # Autograd adds no gradients in place while kernels are followed, and replays keep a few checks.
    assert peak <= most + x.nbytes + 192
    lean = memsave_fx.step(loss, budget=int(0.8 * most))
    for _ in range(2):
        model.zero_grad()
        x.grad = None
        peak = peak_bytes(lean)
    assert peak <= 0.8 * most


@pytest.mark.parametrize("way_in", ["step", pytest.param("backend", marks=pytest.mark.slow)])
def test_transformers_checkpointing_is_one_graph_within_the_budget(way_in, graphs):
    model, tokens = language_model(lora=True), torch.randint(6000, (4, 128))
    model.gradient_checkpointing_enable()

    def loss():
        return model(input_ids=tokens, labels=tokens).loss

    def gradients(work):
        model.zero_grad()
        return peak_bytes(work), [w.grad.clone() for w in model.parameters() if w.requires_grad]

    most, expected = gradients(lambda: loss().backward())
    if way_in == "step":
        train = memsave_fx.step(loss, budget=most // 5)
    else:
        compiled = torch.compile(loss, backend="memsave", options={"budget": most // 5})
        train = lambda: compiled().backward()
    train()
    graphs.clear()
    peak, found = gradients(train)
    torch.testing.assert_close(found, expected)
    assert peak <= most // 5
    assert len(graphs) == 1
