"""A step that is not one graph holds its budget from the first call, with eager's results."""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx import BudgetError, MemsaveError
from memsave_fx.meter import peak_bytes
from tests import models
from tests.helpers import Net, assert_same
from tests.steps import UNTIDY, check, eagerly, mlp, outcome, refinement

uncaptured = torch.compiler.disable


def chain(depth=16):
    x = torch.randn(1024, 64)
    return mlp(depth), uncaptured(lambda model: model(x).square().mean())


@pytest.mark.parametrize("build", UNTIDY)
def test_untidy_steps(build, remade):
    check(*build(), 0.5, skip="tile")
    assert remade


def test_on_each_device(device, remade):
    model, x = models.chain(nn.Dropout, depth=16)
    model, x = model.to(device), x.detach().to(device)
    eager = copy.deepcopy(model)
    torch.manual_seed(1)
    budget = peak_bytes(lambda: eager(x).sum().backward(), device) // 2
    lean = memsave_fx.step(uncaptured(lambda: model(x).sum()), budget=budget)
    torch.manual_seed(1)
    assert peak_bytes(lean, device) <= budget
    assert remade
    assert_same(*([p.grad for p in m.parameters()] for m in (model, eager)))


@pytest.mark.parametrize(("budget", "share"), [("40%", 0.41), ("min", 0.3)])
def test_shares_and_the_least(budget, share):
    lean = check(*chain(32), share, budget=budget, steps=3)
    assert lean.report.measured_peak <= lean.report.budget


def test_a_step_that_fits_replays_nothing(remade):
    check(*chain(), 1.1)
    assert not remade


def test_a_branch_that_flips_to_a_longer_path():
    model, x = mlp(4), torch.randn(1024, 64)

    def loss(turns):
        h = x
        for _ in range(int(turns.item())):
            h = model(h)
        return h.square().mean()

    lean = memsave_fx.step(loss, budget=12 * x.nbytes)
    for turns in (1, 8, 2, 12):
        model.zero_grad()
        assert peak_bytes(lambda: lean(torch.tensor(turns))) <= 12 * x.nbytes  # noqa: B023


def test_past_the_recompile_limit(remade):
    model, x = mlp(16), torch.randn(1024, 64)
    lean = memsave_fx.step(lambda name: model(x).mean() * len(name), budget=10 * x.nbytes)
    with torch._dynamo.config.patch(recompile_limit=1):
        lean("a")
        assert not remade
        assert peak_bytes(lambda: lean("bb")) <= 10 * x.nbytes
    assert remade


def test_refusal_changes_nothing_and_its_minimum_works():
    model, loss = refinement()
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(BudgetError, match="smallest budget") as refusal:
        memsave_fx.step(lambda: loss(model), budget="100KiB")()
    assert_same((model.state_dict(), torch.get_rng_state()), (state, stream))
    assert all(weight.grad is None for weight in model.parameters())
    check(model, loss, 1, budget=refusal.value.minimum)


def test_a_step_that_cannot_be_undone_warns_and_is_right():
    model, x = mlp(2, width=256), torch.randn(256, 256)
    eager = copy.deepcopy(model)
    for run in (model, eager, eager, eager):
        run(x).sum().backward()
    lean = memsave_fx.step(uncaptured(lambda: model(x).sum()), budget="100KiB")
    with pytest.warns(UserWarning, match=r"over the budget by.*fits in \d+ bytes"):
        lean(), lean()
    assert_same(*([p.grad for p in m.parameters()] for m in (model, eager)))


def test_the_callers_own_backward_is_within_the_budget(remade):
    model, loss = chain(32)
    most, expected = outcome(model, eagerly(model, loss))
    lean = memsave_fx.step(lambda: loss(model), budget=most // 3, backward=False)

    def run():
        value = lean()
        value *= 1
        value.backward()
        return value

    peak, found = outcome(model, run)
    assert_same(found, expected)
    assert peak <= most // 3 and remade
    assert not torch._C._len_torch_dispatch_stack()


def test_a_weight_written_before_the_callers_backward_is_an_error():
    model, loss = chain()
    value = memsave_fx.step(lambda: loss(model), budget="min", backward=False)()
    model[0].bias.data += 1e-6
    with pytest.raises(MemsaveError, match="changed after the forward pass"):
        value.backward()


@pytest.mark.parametrize("width", [64, 256])  # a weight that is copied ahead, and one that is not
def test_a_weight_written_inside_the_step(remade, width):
    x = torch.randn(1024, width)

    @uncaptured
    def loss(model):
        h = model(x)
        for weight in model.parameters():
            weight.data.mul_(0.9)
        return model(h).square().mean()

    check(mlp(8, width), loss, 1.2, budget="min")  # replays need copies of the old weights
    assert "addmm" in remade


def test_eagers_error_for_a_tensor_changed_in_place_is_not_lost(evict_everything):
    def body(model, x):
        h = model.first(x)
        h += 1
        return model.second(h)

    model = Net(body, first=mlp(2), second=mlp(2))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        evict_everything(model, budget="min")(torch.randn(64, 64)).sum().backward()


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like])
def test_a_tensor_filled_by_foreign_code_is_kept(evict_everything, make):
    def body(model, x):
        filled = make(x)
        filled.numpy()[:] = 2
        return model.layers(model.layers(x) * (filled + 1))

    model, x = Net(body, layers=mlp(1)), torch.randn(64, 64)
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    output = evict_everything(model, budget="min")(x).sum()
    assert_same(torch.autograd.grad(output, [*model.parameters()]), expected)


def test_autocast_hooks_and_the_users_checkpoint(remade):
    x, calls = torch.randn(1024, 64), []

    @uncaptured
    def loss(model):
        with torch.autocast("cpu"):
            h = checkpoint(model[1], model[0](x), use_reentrant=False)
            h.register_hook(lambda grad: calls.append(1))
            return model[2](h).float().square().mean()

    check(nn.Sequential(mlp(12), mlp(2), mlp(12)), loss, 0.6, steps=1)
    assert len(calls) == 2 and remade


@pytest.mark.parametrize("is_captured", [False, True])
def test_an_excluded_module_is_not_replayed(remade, is_captured):
    def body(model, x):
        h = model.second(model.first(x))
        torch._dynamo.graph_break()
        return h.square().mean()

    model = Net(body, first=mlp(8, activation=nn.Sigmoid), second=mlp(16))
    x, wrap = torch.randn(1024, 64), (lambda f: f) if is_captured else uncaptured
    check(model, wrap(lambda model: model(x)), 1, budget="min", exclude="first")
    assert "tanh" in remade and "sigmoid" not in remade


def test_inductor_gives_way_where_no_plans_fit_and_says_so():
    layers, x = mlp(1), torch.randn(1024, 64)
    rest = uncaptured(lambda model, h: model(h).square().mean())
    model = Net(lambda m, x: rest(m.rest, m.first(x)), first=layers, rest=mlp(24))
    with pytest.warns(UserWarning, match="without Inductor"):
        check(model, lambda model: model(x), 0.5, compiler="inductor", steps=2)


@pytest.mark.parametrize("backward", [None, False])
def test_nothing_outlives_a_step_or_an_error(backward):
    model, seen = mlp(16), []

    @uncaptured
    def loss(x, fails):
        h = model(x)
        seen.extend(weakref.ref(t.untyped_storage()) for t in (x, h))
        return h.square().mean() if not fails else h @ h

    lean = memsave_fx.step(loss, budget="min", backward=backward)
    gc.disable()
    try:
        value = lean(torch.randn(1024, 64), False)
        if backward is False:
            value.backward()
        del value
        with warnings.catch_warnings(), pytest.raises(RuntimeError, match="cannot be multiplied"):
            lean(torch.randn(1024, 64), True)
        assert not any(storage() for storage in seen[:2])
    finally:
        gc.enable()
    gc.collect()
    assert not any(storage() for storage in seen)
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize(
    "write",
    [
        lambda a, b: torch.mul(a, b, out=b),
        lambda a, b: torch.mul(b, b, out=b),
        lambda a, b: b.mul_(b),
        lambda a, b: b[0].mul_(b[1]),
    ],
)
def test_a_kernel_that_reads_what_it_writes(evict_everything, write):
    def body(model, x):
        b = x.cos()
        before = model.layers(b + 1)
        write(x, b)
        return before * model.layers(b)

    model, x = Net(body, layers=mlp(1)), torch.randn(64, 64)
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    output = evict_everything(model, budget="min")(x).sum()
    assert_same(torch.autograd.grad(output, [*model.parameters()]), expected)
    assert any(name.startswith("mul") for name in evict_everything.recomputed)


def test_replays_start_from_what_a_sparse_product_made(remade):
    x, links = torch.randn(1024, 64), torch.eye(1024).to_sparse()

    def loss(model):
        h = x
        for layer in model:
            h = layer(torch.sparse.mm(links, h))
        return h.square().mean()

    check(nn.ModuleList(mlp(1, activation=nn.GELU) for _ in range(12)), loss, 0.75)
    assert "addmm" in remade


def test_every_new_high_over_the_budget_is_told():
    """With gradients that are being summed, a step cannot be undone, and so is not refused."""
    model = mlp(4, 256)
    train = memsave_fx.step(uncaptured(lambda x: model(x).square().mean()), budget="4MiB")
    train(torch.randn(8, 256))
    for rows in (2048, 4096):
        with pytest.warns(UserWarning, match="went over the budget"):
            train(torch.randn(rows, 256))
    train(torch.randn(2048, 256))


def test_what_another_thread_saves_is_told():
    model = mlp(8)

    @uncaptured
    def loss(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, x).result().sum()

    with pytest.warns(UserWarning, match=r"cannot hold the budget for 2\.\d MiB.*another thread"):
        memsave_fx.step(loss, budget="10MiB")(torch.randn(1024, 64))


def test_a_step_that_went_over_its_budget_has_a_report():
    model = mlp(4, 256)
    train = memsave_fx.step(uncaptured(lambda x: model(x).square().mean()), budget="4MiB")
    train(torch.randn(128, 256))
    with pytest.warns(UserWarning, match="went over"):  # as it has added to the gradients
        train(torch.randn(4096, 256))
    assert train.report.measured_peak > train.report.budget
