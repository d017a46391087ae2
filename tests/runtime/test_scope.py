"""Steps that are more than one graph: new paths are followed, and known ones run under plans."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same, step, step_peak
from tests.steps import eagerly, mlp, outcome


def test_several_calls_share_one_budget(way, remade):
    model, chunks = mlp(10), torch.randn(6, 512, 64)
    loss = lambda run: sum(run(chunk).square().mean() for chunk in chunks)
    most, expected = outcome(model, eagerly(model, loss))
    run = eagerly(way(model, chunks[0], budget=most // 2), loss)
    for is_known in (False, False, True, True):
        remade.clear()
        peak, found = outcome(model, run)
        assert_same(found, expected)
        assert peak <= most // 2
        assert bool(remade) != is_known


def branching():
    """After a break it goes on with a short stack or a long one, and ends with uncaptured code."""
    tail = torch.compiler.disable(lambda h: h.sin().square().mean())

    def body(model, given):
        x, is_long = given
        h = model.first(x)
        return tail(model.long(h) if is_long.item() else model.short(h))

    return Net(body, first=mlp(12), short=mlp(4), long=mlp(24)), torch.randn(1024, 64)


def trainer(way, model, **options):
    if way == "step":
        return memsave_fx.step(model, **options)
    if way == "attach":  # which leaves backward to the trainer
        lean = memsave_fx.step(model, backward=False, **options)
    else:
        lean = torch.compile(model, backend="memsave", options=options)

    def train(given):
        (loss := lean(given)).backward()
        return loss

    return train


@pytest.mark.parametrize("way", ["backend", "step", pytest.param("attach", marks=pytest.mark.slow)])
def test_a_limit_holds_on_every_path_and_known_ones_are_not_followed(way, followed, backend):
    model, x = branching()
    budget = 16 * x.nbytes
    train = trainer(way, model, budget=budget)
    turns = [(0, False), (0, True), (0, True), (1, False), (1, True), (0, True)]
    for is_long, is_known in turns:
        given = x, torch.tensor(is_long)
        most, expected = outcome(model, eagerly(model, lambda model, g=given: model(g)))
        followed.clear()
        peak, found = outcome(model, lambda g=given: train(g))
        assert_same(found, expected)
        assert peak <= budget < most
        assert ("aten.addmm.default" not in followed) == is_known
        assert any("backward" in name for name in followed) != is_known
    assert backend.recomputed


@pytest.mark.parametrize("way", ["backend", "step"])
def test_a_known_path_is_checked_for_larger_sizes(way):
    grown = torch.compiler.disable(lambda h, rows: model.late(h.repeat(rows, 1)).square().mean())
    model = Net(lambda m, given: grown(m.early(given[0]), given[1]), early=mlp(2), late=mlp(16))
    x, budget = torch.randn(256, 64), 6 * 2**20
    train = trainer(way, model, budget=budget)
    for rows in (1, 1, 1, 8, 1, 8):
        given = x, rows
        _, expected = outcome(model, eagerly(model, lambda model, g=given: model(g)))
        peak, found = outcome(model, lambda g=given: train(g))
        assert_same(found, expected)
        assert peak <= budget


@pytest.mark.slow
def test_a_record_that_adds_to_gradients_also_serves_a_step_that_makes_them():
    def body(model, x):
        h = model.first(x)
        torch._dynamo.graph_break()
        return model.second(h).square().mean()

    model, x = Net(body, first=mlp(24), second=mlp(80)), torch.randn(256, 64)
    model.first.requires_grad_(False)
    x.requires_grad_()
    model(x).backward()
    budget = 2_300_000
    train = memsave_fx.step(model, budget=budget)
    train(x)
    for _ in range(2):
        model.zero_grad()
        assert peak_bytes(lambda: train(x)) <= budget


def test_a_graph_may_overwrite_what_uncaptured_code_has_made(remade):
    before = torch.compiler.disable(lambda x: x.sin() * 2)
    after = torch.compiler.disable(lambda h, turns: nn.Sequential(*[model.late] * turns)(h))

    def body(model, given):
        h = before(given[0])
        h.mul_(3)
        return after(h, given[1]).square().mean()

    model, x = Net(body, late=mlp(2)), torch.randn(1024, 64)
    train = memsave_fx.step(model, budget=12 * x.nbytes)
    for turns in (3, 3, 3, 20):
        given = x, turns
        _, expected = outcome(model, eagerly(model, lambda model, g=given: model(g)))
        assert_same(outcome(model, lambda g=given: train(g))[1], expected)
    assert remade


def test_a_result_may_be_changed_between_two_calls(backend):
    layers = mlp(8)
    model = Net(torch.compiler.disable(lambda m, x: m.layers(x) * 2), layers=layers)
    x = torch.randn(1024, 64)
    loss = lambda run: run(run(x).add_(1)).square().mean()
    _, expected = outcome(model, eagerly(model, loss))
    assert_same(outcome(model, eagerly(backend(model, budget="min"), loss))[1], expected)


@pytest.mark.parametrize("way", ["backend", pytest.param("attach", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_callers_backward_is_refused_and_undone(way):
    model, x = branching()
    given, stream = (x, torch.tensor(1)), torch.get_rng_state()
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        trainer(way, model, budget=x.nbytes)(given)
    assert all(weight.grad is None for weight in model.parameters())
    assert_same(torch.get_rng_state(), stream)
    train = trainer(way, model, budget=refusal.value.minimum)
    for _ in range(3):
        assert outcome(model, lambda: train(given))[0] <= refusal.value.minimum


def test_a_backward_that_reaches_other_weights_is_not_refused(backend):
    (model, x), scale = branching(), torch.ones((), requires_grad=True)
    with pytest.warns(UserWarning, match="went over the budget"):
        (backend(model, budget=x.nbytes)((x, torch.tensor(0))) * scale).backward()
    assert scale.grad is not None and model.first[0].weight.grad is not None


def test_a_compiled_model_can_be_copied_and_pickled(backend):
    model, x = mlp(12), torch.randn(1024, 64)
    lean = backend(model, budget="60%")
    lean(x).sum().backward()
    for twin in (copy.deepcopy(lean), pickle.loads(pickle.dumps(lean))):
        assert step_peak(twin, twin, x) <= 0.6 * step_peak(model, model, x)


def test_a_call_whose_output_is_dropped_is_not_waited_for(backend):
    model, x = mlp(10), torch.randn(512, 64)
    lean = backend(model, budget="80%")
    lean(x)
    (loss := lean(x).sum()).backward()
    lean(x).sum().backward()
    assert loss.requires_grad and len(set(backend.graphs)) == 1


def test_a_budget_that_eager_meets_is_not_refused(way):
    model, x = nn.Sequential(mlp(1), nn.Linear(64, 2000)), torch.randn(256, 64)
    loss = lambda run: run(x).log_softmax(-1)[:, 0].sum()
    budget, _ = outcome(model, eagerly(model, loss))
    with pytest.warns(UserWarning, match="if the loss outside the model takes"):
        assert outcome(model, eagerly(way(model, x, budget=budget), loss))[0] <= budget


def gamma(z):
    return gamma(z + 1) / z if z < 1.5 else z.lgamma().exp()


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        total = x * self.order
        for k in range(4):
            total = total + (x - k).tanh() * x.sin() / gamma(self.order + k)
        return total


def test_a_formula_that_branches_on_its_weight_is_tiled(backend, loops):
    layers = (layer for _ in range(3) for layer in (nn.Linear(64, 64), Series()))
    body = lambda model, x: model.layers(x * 2).mean(1)
    model, x = Net(body, layers=nn.Sequential(*layers)).double(), torch.randn(4096, 64).double()
    eager, lean, before = copy.deepcopy(model), backend(model), set(vars(model.layers[1]))
    for order in (0.3, 0.3, 1.7):
        for series in (*model.layers[1::2], *eager.layers[1::2]):
            series.order.data.fill_(order)
        torch.testing.assert_close(step(lean, model, [x]), step(eager, eager, [x]))
    assert step_peak(lean, model, x) < 0.3 * step_peak(eager, eager, x)
    assert set(vars(model.layers[1])) == before
    loops.clear()
    assert peak_bytes(lambda: model(x).sum().backward()) and not loops


def test_a_plan_that_keeps_its_output_where_the_followed_form_did_not(followed):
    """The first step runs the softmax in tiles, and so its record lacks the result."""
    torch.manual_seed(0)
    model, x = nn.Sequential(mlp(1, 32), nn.Linear(32, 256)), torch.randn(4096, 32)

    def loss(model):
        scores = model(x).log_softmax(-1)
        torch._dynamo.graph_break()
        return scores[:, 0].mean() + scores[:, 1].mean()

    most, expected = outcome(model, eagerly(model, loss))
    for share in (0.6, 0.75, 0.95):
        lean = memsave_fx.step(lambda: loss(model), budget=int(share * most))
        for _ in range(3):
            followed.clear()
            peak, found = outcome(model, lean)
            torch.testing.assert_close(found, expected)
            assert peak <= share * most
        assert not followed


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_gradient_between_graphs_counts_once_unless_it_is_copied(followed, is_strided):
    model, x = nn.Linear(8, 64), torch.randn(64, 64, 8)
    scale = torch.randn(64, 64, 64)
    scale = scale.permute(2, 1, 0).contiguous().permute(2, 1, 0) if is_strided else scale

    class Weighted(torch.autograd.Function):
        forward = staticmethod(lambda ctx, h: h.sum())
        backward = staticmethod(lambda ctx, grad: grad * scale)

    def loss(model):
        return torch.compiler.disable(Weighted.apply)(model(x))

    most, expected = outcome(model, eagerly(model, loss))
    assert most == pytest.approx((1 + is_strided) * scale.nbytes, rel=0.05)
    budget = int(1.5 * scale.nbytes)
    lean = memsave_fx.step(lambda: loss(model), budget=budget, strict=False, skip="tile")
    with pytest.warns(match="cannot meet") if is_strided else contextlib.nullcontext():
        for _ in range(3):
            followed.clear()
            assert_same(outcome(model, lean)[1], expected)
    assert ("aten.mm.default" in followed) == is_strided
