"""A followed step that repeats an earlier one leaves backward alone, and still holds its limit."""

import copy

import pytest
import torch
from torch import nn

import memsave_fx
from tests.helpers import assert_same
from tests.steps import check, eagerly, mlp, outcome, penalty, physics

uncaptured = torch.compiler.disable
TANH_BACKWARD = "aten.tanh_backward.default"


def chain(depth=16):
    x = torch.randn(1024, 64)
    return mlp(depth), uncaptured(lambda model: model(x).square().mean())


@pytest.mark.parametrize(("build", "share"), [(physics, 1.2), (penalty, 0.8), (chain, 0.7)])
def test_backward_is_no_longer_followed(build, share, monkeypatch, remade):
    passes, follow = [], memsave_fx.runtime.follower.Follower.follow_backward
    monkeypatch.setattr(
        "memsave_fx.runtime.follower.Follower.follow_backward",
        lambda *args: passes.append(1) or follow(*args),
    )
    lean = check(*build(), share, steps=7, skip="tile")
    assert 1 < len(passes) < 6
    assert bool(remade) == (share < 1)
    assert 0 < lean.measured_peak <= lean.state.limit


def test_nested_replays_stay_followed(followed):
    lean = check(*chain(48), 0.2, steps=6)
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


def test_a_hook_that_begins_to_update_weights_late():
    def train(model, step):
        calls = []

        def update(_):
            if len(calls) > 6:
                with torch.no_grad():
                    model[0].bias.add_(1)  # which only a replay reads again

        model[-2].weight.register_post_accumulate_grad_hook(update)
        return [calls.append(1) or outcome(model, step)[1] for _ in range(8)]

    model, loss = chain()
    eager = copy.deepcopy(model)
    lean = memsave_fx.step(lambda: loss(model), budget="60%")
    assert_same(train(model, lean), train(eager, eagerly(eager, loss)))


def test_python_numbers_are_not_taken_for_unseen_tensors():
    x = torch.randn(8, 8)

    @uncaptured
    def loss(model):
        h = model(x)
        for _ in range(2000):
            h = h * 1.0001
        return h.sum()

    check(nn.Linear(8, 8), loss, 1, steps=1, budget=2**20)  # whose warning would be an error
