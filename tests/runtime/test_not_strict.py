"""`strict=False` gets as near to a limit as it can."""

import pickle

import pytest
import torch

import memsave_fx
from tests.helpers import Net, assert_same
from tests.steps import eagerly, mlp, outcome


@pytest.mark.parametrize("limit", [{"budget": "100KiB"}, {"memory": "100MiB"}], ids=str)
@pytest.mark.parametrize("is_captured", [True, False])
def test_it_says_once_how_near_and_never_refuses(limit, is_captured):
    body = lambda model, x: model.layers(x).mean()
    model = Net(body if is_captured else torch.compiler.disable(body), layers=mlp(16))
    x, train = torch.randn(1024, 64), memsave_fx.step(model, strict=False, skip="tile", **limit)
    eager, expected = outcome(model, eagerly(model, lambda model: model(x)))
    with pytest.warns(UserWarning, match=r"as near to it as it can. The step needs \d") as said:
        for _ in range(3):
            peak, found = outcome(model, lambda: train(x))
            assert_same(found, expected)
            assert peak < 0.6 * eager
    assert len(said) == 1


def test_an_optimizer_still_updates():
    model, x = mlp(4), torch.randn(256, 64)
    optimizer, before = torch.optim.AdamW(model.parameters()), model[0].weight.clone()
    train = memsave_fx.step(
        lambda: model(x).sum(), optimizer=optimizer, memory="1MiB", strict=False
    )
    with pytest.warns(UserWarning, match="as near to it as it can"):
        train()
    assert not torch.equal(model[0].weight, before)


def test_a_pickle_keeps_it():
    lean = pickle.loads(pickle.dumps(memsave_fx.rewrite(mlp(4), budget="10KiB", strict=False)))
    with pytest.warns(UserWarning, match="as near to it as it can"):
        lean(torch.randn(256, 64)).sum().backward()
