"""The shapes of computation that whole steps have, each in one graph."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.steps import check, mlp


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(32, 32),
        pytest.param(
            lambda: nn.LSTM(32, 32, 2, dropout=0.3, bidirectional=True, batch_first=True),
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda: nn.GRU(32, 32, 2, bias=False), marks=pytest.mark.slow),
        pytest.param(
            lambda: nn.RNN(32, 32, 3, nonlinearity="relu", dropout=0.1), marks=pytest.mark.slow
        ),
    ],
)
def test_a_recurrent_layer_runs_in_pieces(layer, graphs):
    x = torch.randn(96, 96, 32)

    def loss(model):
        output, state = model(x)
        return output[-1].square().mean() + state[-1].sum() / 100

    model = layer()
    check(model, loss, 0.9 if isinstance(model, nn.RNN) else 0.5, 1e-5, steps=1)
    assert "pieces along time" in graphs[-1].code


def test_a_recurrent_layer_runs_in_pieces_with_a_rate_of_dropout_that_changes(graphs):
    x = torch.randn(24, 256, 32)
    for rate in 0.1, 0.2, 0.0:
        loss = lambda model: model(x)[0][-1].square().mean()
        check(nn.LSTM(32, 32, 2, dropout=rate), loss, 0.45, 1e-5, steps=1)
        assert "pieces along time" in graphs[-1].code


SUMS = {
    "index_add": lambda zeros, at, rows: zeros.index_add(0, at, rows),
    "scatter_add_": lambda zeros, at, rows: zeros.scatter_add_(
        0, at[:, None].expand_as(rows), rows
    ),
    "index_put": lambda zeros, at, rows: zeros.index_put((at,), rows, accumulate=True),
}


@pytest.mark.parametrize("name", SUMS)
def test_messages_on_edges_never_exist_whole(name, loops):
    x, (source, target) = double(200, 64), torch.randint(200, (2, 8000))

    def loss(model):
        h = model(x)
        messages = (h[source] * h.index_select(0, target)).tanh()
        return SUMS[name](h.new_zeros(200, 64), target, messages).square().mean()

    check(mlp(1).double(), loss, 0.35, 1e-9, steps=1, budget=None)
    assert loops


def test_a_sum_into_other_than_zeros_is_not_split():
    x, (source, target) = double(200, 64), torch.randint(200, (2, 8000))
    loss = lambda model: (h := model(x)).index_add(0, target, h[source].tanh()).square().mean()
    check(mlp(1).double(), loss, 1, 1e-9, steps=1, budget="min")


def test_several_sums_with_a_formula_after_them(loops):
    x, labels = double(2, 4, 96, 96), torch.randint(20, (2, 1, 96, 96))

    def loss(model):
        logits = model(x)
        p, y = logits.softmax(1), torch.zeros_like(logits).scatter_(1, labels, 1.0)
        hit, extra = (p * y).sum((0, 2, 3)), (p * (1 - y)).sum((0, 2, 3))
        return F.cross_entropy(logits, labels[:, 0]) - (hit / (hit + extra)).mean()

    check(nn.Conv2d(4, 20, 1).double(), loss, 0.6, 1e-9, steps=1, budget=None)
    assert len(loops[0].tiles) > 2  # so not along the batch


def test_attention_written_by_hand(loops):
    x = double(2, 512, 64)

    def loss(model):
        q, k, v = (layer(x).view(2, 512, 2, 32).transpose(1, 2) for layer in model)
        scores = (q @ k.mT / 32**0.5).masked_fill(torch.eye(512, dtype=torch.bool), -1e9)
        return (scores.softmax(-1) @ v).square().mean()

    check(nn.ModuleList(mlp(1) for _ in range(3)).double(), loss, 0.4, 1e-9, steps=1)
    assert loops


def test_rows_through_many_layers(loops):
    x = double(8192, 64)
    check(mlp(8).double(), lambda model: model(x).square().mean(), 0.15, 1e-9, steps=1)
    assert loops


@pytest.mark.parametrize("kind", ["plain", "written", "no_grad", "repeated"])
def test_slices_that_a_loop_takes(kind, graphs):
    x = torch.randn(64, 12, 64)

    def loss(model):
        rates, state = model(x) * 1, 0
        for t in range(12):
            with torch.set_grad_enabled(kind != "no_grad" or t != 3):
                rate = rates[:, t // 2 if kind == "repeated" else t]
            state = (state + (rate.add_(1) if kind == "written" else rate)).sin()
        return state.sum()

    check(mlp(1), loss, 1.01, steps=1, budget=None)
    assert ("unbind" in graphs[-1].code) == (kind == "plain")


def test_all_pairs_with_a_mask_are_tiled_by_default(loops):
    x = double(1024, 64)

    def loss(model):
        z, own = F.normalize(model(x)), torch.eye(1024, dtype=torch.bool)
        return F.cross_entropy((z @ z.T).masked_fill(own, -1e9), torch.arange(1024).roll(1))

    check(mlp(1).double(), loss, 0.3, 1e-9, steps=1, budget=None)
    assert loops
