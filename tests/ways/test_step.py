"""What `step` takes and returns."""

import copy
import logging
import pickle
from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import memsave_fx
from memsave_fx import BudgetError, MemsaveError
from memsave_fx.meter import peak_bytes
from tests.helpers import assert_same
from tests.steps import check, mlp, stateful


@dataclass(frozen=True, slots=True)
class Result:
    loss: torch.Tensor
    extra: torch.Tensor


Pair = namedtuple("Pair", "extra loss")
RESULTS = {
    "tuple": (lambda loss, extra: (loss, [extra], "text"), lambda r: (r[0], r[1][0])),
    "dict": (lambda loss, extra: {"extra": extra, "loss": loss}, lambda r: (r["loss"], r["extra"])),
    "mapping": (lambda loss, extra: UserDict(loss=loss, x=extra), lambda r: (r["loss"], r["x"])),
    "dataclass": (Result, lambda r: (r.loss, r.extra)),
    "named": (lambda loss, extra: Pair(extra, loss), lambda r: (r.loss, r.extra)),
    "object": (lambda loss, extra: SimpleNamespace(loss=loss, x=extra), lambda r: (r.loss, r.x)),
}


def grads(model):
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("kind", RESULTS)
def test_it_returns_the_same_detached(kind, graphs):
    (pack, unpack), model, x = RESULTS[kind], mlp(2), torch.randn(8, 64)
    eager = copy.deepcopy(model)
    (loss := (output := eager(x)).sum()).backward()
    result = memsave_fx.step(lambda x: pack((y := model(x)).sum(), y))(x)
    assert type(result) is type(pack(x, x)) and graphs
    assert_same((unpack(result), grads(model)), ((loss, output), grads(eager)))
    assert not any(tensor.requires_grad for tensor in unpack(result))


def test_the_output_of_a_transformers_model():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=99, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(99, (2, 8))
    output = memsave_fx.step(model, budget="1GB")(input_ids=tokens, labels=tokens)
    assert_same(output.logits, model(tokens).logits)
    assert not output["logits"].requires_grad and not output.loss.requires_grad
    assert all(grad is not None for grad in grads(model))


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(8)

    @memsave_fx.step(budget="70%")
    def learn(self, x, *, scale=1.0):
        """One step."""
        return scale * self.layers(x).square().mean()


def test_it_decorates_methods(backend):
    first, second, x = Learner(), pickle.loads(pickle.dumps(Learner())), torch.randn(1024, 64)
    for model in (first, second):
        expected = torch.autograd.grad(2 * model.layers(x).square().mean(), [*model.parameters()])
        model.learn(x, scale=2.0)
        assert_same(grads(model), list(expected))
    assert backend.recomputed
    assert first.learn.__doc__ == "One step."
    assert memsave_fx.explain(first.learn, (x,)).peak == first.learn.report.peak


def test_backward_may_be_the_callers():
    model, x = mlp(2), torch.randn(8, 64)
    expected = list(torch.autograd.grad(4 * model(x).sum(), [*model.parameters()]))
    loss = lambda: model(x).sum()
    memsave_fx.step(loss, backward=lambda value: (4 * value).backward())()
    assert_same(grads(model), expected)
    model.zero_grad()
    value = memsave_fx.step(loss, backward=False)()
    assert grads(model) == [None] * 4
    (4 * value).backward()
    assert_same(grads(model), expected)


def test_under_no_grad_it_only_evaluates(graphs):
    model, x = mlp(2), torch.randn(8, 64)
    with torch.no_grad():
        assert_same(memsave_fx.step(lambda: model(x).sum(), budget=1)(), model(x).sum())
    assert grads(model) == [None] * 4 and not graphs


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda y: None, "returned NoneType with no loss"),
        (lambda y: {"total": y.sum()}, "returned dict with no loss"),
        (lambda y: y, r"shape \[8, 64\].*mean"),
        (lambda y: y.sum().detach(), "requires a gradient"),
    ],
)
def test_a_result_with_no_loss_is_refused(result, message):
    model = mlp(1)
    with pytest.raises(MemsaveError, match=message):
        memsave_fx.step(lambda x: result(model(x)), budget="1GB")(torch.randn(8, 64))
    assert not torch._dynamo.config.allow_rnn


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: memsave_fx.step("6GiB"), "takes a function"),
        (lambda: memsave_fx.step(budgett=1), "Unknown option"),
        (lambda: memsave_fx.step(backward="yes"), "`backward` must be"),
        (lambda: memsave_fx.step(sum).report, "No step has run"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MemsaveError, match=message):
        call()


def test_the_loss_gets_no_reserve_and_dropped_results_do_not_count(remade):
    model, x = nn.Sequential(mlp(1), nn.Linear(64, 4000)), torch.randn(1024, 64)
    labels = torch.randint(4000, (1024,))
    check(model, lambda model: nn.functional.cross_entropy(model(x), labels), 0.25, 1e-5)
    assert not remade  # one graph needs no evicting


def test_one_graph_is_refused_before_it_runs():
    model = nn.Sequential(mlp(2), nn.BatchNorm1d(64))
    with pytest.raises(BudgetError):
        memsave_fx.step(lambda x: model(x).sum(), budget="20KiB")(torch.randn(1024, 64))
    assert not model[1].num_batches_tracked


@pytest.mark.parametrize("is_one_graph", [True, False])
def test_the_report_predicts_and_measures(is_one_graph):
    x = torch.randn(1024, 64)
    model, loss = (mlp(16), lambda m: m(x).square().mean()) if is_one_graph else stateful()
    most = peak_bytes(lambda: loss(model).backward())
    lean = memsave_fx.step(lambda: loss(model), budget=most // 2)
    model.zero_grad()
    lean()
    model.zero_grad()
    peak, report = peak_bytes(lean), lean.report
    assert report.budget == most // 2 and "(measured)" in str(report)
    assert report.measured_peak == pytest.approx(peak, rel=0.05)
    assert report.peak == pytest.approx(peak, rel=0.1)
    assert report.eager_peak == pytest.approx(most, rel=0.1)
    assert "recomputed" in {row.action for row in report.storages}
    assert memsave_fx.explain(lean).peak == report.peak
    plain = memsave_fx.explain(lambda: loss(model), capture="step", budget=most // 2)
    assert plain.peak == report.peak


def test_a_logged_warning_does_not_break_the_graph(graphs, log):
    if not hasattr(nn.functional, "linear_cross_entropy"):
        pytest.skip("Dynamo cannot move a logger's call in this release")
    model, logger = nn.Linear(8, 8), logging.getLogger("memsave_fx.user")

    @memsave_fx.step
    def train(x):
        y = model(x).tanh()
        logger.warning("a note")
        return y.square().sum()

    for _ in range(2):
        train(torch.ones(8))
    assert len(graphs) == log.count("a note") == 2


def test_a_step_of_many_kernels_is_not_profiled(monkeypatch):
    model, x = nn.Linear(8, 8), torch.ones(8)
    for most, is_measured in (1000, True), (3, False):
        monkeypatch.setattr("memsave_fx.runtime.scope._MOST_MEASURED", most)
        train = memsave_fx.step(lambda x: model(x).tanh().sum())
        train(x)
        assert (train.report.measured_peak is not None) == is_measured
