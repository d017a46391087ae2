"""A followed step that repeats an earlier one leaves backward alone, and still holds its limit."""

import copy

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.runtime.follower import Follower
from tests.helpers import assert_same
from tests.runtime.test_evicting import chain, uncaptured
from tests.steps import check, eagerly, mlp, outcome, penalty, physics

TANH_BACKWARD = "aten.tanh_backward.default"


@pytest.mark.parametrize(("build", "share"), [(physics, 1.2), (penalty, 0.8), (chain, 0.7)])
def test_backward_is_no_longer_followed(build, share, monkeypatch, remade):
    passes, follow = [], Follower.follow_backward
    monkeypatch.setattr(
        Follower, "follow_backward", lambda *args: passes.append(1) or follow(*args)
    )
    lean = check(*build(), share, steps=7, skip="tile")
    assert 1 < len(passes) < 6
    assert bool(remade) == (share < 1)
    assert 0 < lean.measured_peak <= lean.state.limit


def test_nested_replays_stay_followed(followed):
    model, loss = chain(48)
    lean = check(model, loss, 0.2, steps=6)
    model.zero_grad()
    followed.clear()
    lean()
    assert TANH_BACKWARD in followed


def test_another_forward_pass_is_followed_to_its_end(followed):
    model, x = mlp(4), torch.randn(1024, 64)

    @uncaptured
    def loss(turns):
        h = x
        for _ in range(turns):
            h = model(h)
        return h.square().mean()

    budget = 12 * x.nbytes
    lean = memsave_fx.step(loss, budget=budget)
    for turns, is_followed in [*[(4, None)] * 5, (4, False), (5, True), (4, False)]:
        followed.clear()
        peak, found = outcome(model, lambda turns=turns: lean(turns))
        assert is_followed in (None, TANH_BACKWARD in followed)
        assert_same(found, outcome(model, eagerly(turns, loss))[1])
        assert peak <= budget


def test_a_step_that_makes_gradients_does_not_repeat_one_that_added_to_them(followed):
    model, loss = chain()
    lean = memsave_fx.step(lambda: loss(model), budget="70%")
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for _ in range(6):
        followed.clear()
        lean()
    assert TANH_BACKWARD not in followed
    model.zero_grad()
    lean()
    assert TANH_BACKWARD in followed


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.action()
        return grad, None


def passing(hook):
    return lambda h, weight, action: (hook(h, weight, action), h)[1]


USERS_CODE = {
    "tensor": passing(lambda h, _, action: h.register_hook(lambda _: action())),
    "node": passing(lambda h, _, action: h.grad_fn.register_prehook(lambda _: action())),
    "weight": passing(
        lambda _, w, action: w.register_post_accumulate_grad_hook(lambda _: action())
    ),
    "function": lambda h, _, action: Calling.apply(h, action),
}


@pytest.mark.parametrize("kind", USERS_CODE)
def test_code_in_backward_that_begins_to_write_late(kind):
    def train(model, make_step):
        calls = []

        def action():
            if len(calls) > 6:
                with torch.no_grad():
                    model[0].bias.add_(1)  # which only a replay reads again

        @uncaptured
        def loss(model):
            calls.append(1)
            return USERS_CODE[kind](model(x), model[-2].weight, action).square().mean()

        step = make_step(model, loss)
        return [outcome(model, step)[1] for _ in range(8)]

    def lean(model, loss):
        return memsave_fx.step(lambda: loss(model), budget=12 * x.nbytes)

    model, x = mlp(16), torch.randn(1024, 64)
    assert_same(train(copy.deepcopy(model), lean), train(model, eagerly))


@pytest.mark.parametrize("retains", ["graph", "grads"])
def test_a_step_that_begins_to_retain_late_holds_its_budget(retains):
    model, x, calls, kept = mlp(24), torch.randn(1024, 64), [], []

    @uncaptured
    def loss():
        calls.append(1)
        kept[:] = [h := model[:2](x)]
        for layer in model[2:]:
            h = layer(h)
            if len(kept) < 5 and isinstance(layer, nn.Tanh) and layer in model[-8:]:
                kept.append(h)
        for h in kept if retains == "grads" and len(calls) > 6 else ():
            h.retain_grad()
        return kept[-1].square().mean()

    def backward(loss):
        loss.backward(retain_graph=len(calls) > 6)

    budget = 20 * x.nbytes
    lean = memsave_fx.step(loss, budget=budget, backward=backward if retains == "graph" else None)
    for _ in range(8):
        kept.clear()
        assert outcome(model, lean)[0] <= budget


def test_python_numbers_are_not_taken_for_unseen_tensors():
    x = torch.randn(8, 8)

    @uncaptured
    def loss(model):
        h = model(x)
        for _ in range(2000):
            h = h * 1.0001
        return h.sum()

    check(nn.Linear(8, 8), loss, 1, steps=1, budget=2**20)  # whose warning would be an error


def test_a_sparse_leaf(monkeypatch):
    model, x = mlp(2), torch.randn(64, 64)
    edges = torch.eye(64).to_sparse().requires_grad_()
    loss = uncaptured(lambda model: torch.sparse.mm(edges, model(x)).square().mean())
    lean = memsave_fx.step(lambda: loss(model), budget=2**20)
    expected = outcome(model, eagerly(model, loss))[1]
    monkeypatch.setattr(Follower, "_fork_at", lambda *_: None)  # so that every step is followed
    for _ in range(4):
        assert_same(outcome(model, lean)[1], expected)
