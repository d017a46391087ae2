"""How often a function is traced."""

import logging

import pytest
import torch
from torch import nn

import memsave_fx
from tests.helpers import Net, assert_same
from tests.steps import eagerly, mlp, outcome


def test_a_break_deep_in_a_call_does_not_have_the_model_traced_for_each_level():
    traced = []

    @torch.compiler.assume_constant_result
    def note():
        traced.append(None)
        return 1

    def loss(x):
        h = model(x) * note()
        return h.sum() * h.max().item()

    def second(x):
        return loss(x) + 1

    def third(x):
        return second(x) + 1

    def fourth(x):
        return third(x) + 1

    model, x = mlp(2, 8), torch.randn(4, 8)
    found = memsave_fx.step(fourth)(x)
    assert len(traced) == 3
    assert_same(found, fourth(x).detach())


def test_labels_of_another_size_do_not_have_the_model_traced_again(graphs):
    @torch.compiler.disable
    def criterion(output, batch):
        return output.sum() * batch["boxes"].sum()

    model = mlp(2, 8)
    train = memsave_fx.step(lambda batch: criterion(model(batch["image"]), batch))
    for count in (2, 3, 5):
        batch = {"image": torch.randn(4, 8), "boxes": torch.randn(count, 4)}
        assert_same(train(batch), criterion(model(batch["image"]), batch).detach())
    assert len(graphs) == 3 and len(set(graphs)) == 1


class Block(nn.Module):
    def __init__(self, inner, outer):
        super().__init__()
        self.first, self.second = nn.Linear(inner, outer), nn.Linear(outer, outer)

    def forward(self, x):
        return self.second(nn.functional.gelu(self.first(x)))


def test_modules_that_share_their_code_each_have_their_own_traces(graphs):
    blocks = nn.ModuleList(Block(8 + index, 9 + index) for index in range(4))

    def loss(x):
        for block in blocks:
            x = block(x)
            torch._dynamo.graph_break()
        return x.sum()

    with torch._dynamo.config.patch(recompile_limit=2):
        memsave_fx.step(loss)(torch.randn(4, 8))
    assert len(set(graphs)) == len(blocks)


def test_past_the_limit_the_functions_below_still_save_and_nothing_is_logged(capfd):
    blocks = nn.ModuleList(Block(64, 64) for _ in range(6))

    def body(model, given):
        x, name = given
        for block in model.blocks:
            x = block(x)
        return x.mean() * len(name)

    model, x = Net(body, blocks=blocks), torch.randn(4096, 64)
    train = memsave_fx.step(model)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("a", "bb", "ccc"):
            eager, expected = outcome(model, eagerly(model, lambda run, n=name: run((x, n))))
            peak, found = outcome(model, lambda n=name: train((x, n)))
            assert_same(found, expected)
            assert peak < 0.85 * eager
    assert "recompile" not in capfd.readouterr().err


def test_reading_a_number_logs_nothing(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("torch._dynamo"), "handlers", [handler])
    torch._dynamo.variables.tensor.TensorVariable._warn_capture_scalar_outputs.cache_clear()
    model = mlp(1, 8)
    memsave_fx.step(lambda x: model(x).sum() * x.max().item())(torch.randn(4, 8))
    assert not records


def test_a_full_graph_gets_dynamos_own_error_at_the_limit():
    lean = torch.compile(lambda x, name: x * len(name), backend="memsave", fullgraph=True)
    x = torch.ones(2, requires_grad=True)
    with torch._dynamo.config.patch(recompile_limit=1):
        lean(x, "a")
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            lean(x, "bb")
