"""An embedding that shares its weight with the head."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same

HEADS = {"linear": F.linear, "t": lambda h, w: h @ w.t()}


def tied(head=F.linear, padding=None):
    body = lambda m, x: head(m.words(x).tanh(), m.words.weight).square().mean()
    return Net(body, words=nn.Embedding(4096, 64, padding)), torch.tensor([[1, 7, 4095, 7, 7]])


@pytest.mark.parametrize(("head", "padding"), [("linear", None), ("t", 7), ("linear", -1)])
def test_its_gradients_are_added_in_place_with_the_same_bits(head, padding, graphs):
    model, x = tied(HEADS[head], padding)
    weight = model.words.weight
    assert peak_bytes(lambda: model(x).backward()) >= 3 * weight.nbytes
    expected, budget = weight.grad, int(2.3 * weight.nbytes)
    train = memsave_fx.step(model, budget=budget)
    for _ in range(2):
        weight.grad = None
        peak = peak_bytes(lambda: train(x))
    assert peak <= budget
    assert_same(weight.grad, expected)
    assert "tied_embedding" in graphs[-1].code


def test_second_derivatives_and_autocast(graphs):
    model, x = tied()

    def derivatives(run):
        with torch.autocast("cpu"):
            loss = run(x)
        (first,) = torch.autograd.grad(loss, model.words.weight, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), model.words.weight)

    lean = torch.compile(model, backend="memsave", options={"budget": "1GB"})
    torch.testing.assert_close(derivatives(lean), derivatives(model))
    assert "tied_embedding" in graphs[-1].code


def test_another_kind_of_use_is_left_alone(backend):
    backend.check(*tied(lambda h, w: h * w[0]), budget="1GB")
    assert "tied_embedding" not in backend.graphs[-1].code
