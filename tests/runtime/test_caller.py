"""Steps whose loss and backward are the caller's, in the orders in which people write them."""

import gc
import weakref

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same
from tests.steps import eagerly, mlp, outcome

ROWS = 1024
TENSOR = ROWS * 64 * 4  # bytes
LOSS_MAY_EXCEED = "if the loss outside the model takes"


def followed_model(end=lambda h: h):
    """Dynamo captures none of it, which keeps these tests quick."""
    body = torch.compiler.disable(lambda m, x: end(m.layers(x)))
    return Net(body, layers=mlp(12)), torch.randn(ROWS, 64)


def test_weights_may_be_updated_after_a_call_that_gets_no_backward(backend):
    def train(model, run, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            metric = run(x)
            optimizer.step()
        return metric, list(model.parameters())

    results = []
    for wrap in (lambda model: model, lambda model: backend(model, budget=16 * TENSOR)):
        torch.manual_seed(0)
        model, x = followed_model()
        results.append(train(model, wrap(model), x))
    assert_same(*results)


def test_a_buffer_may_be_reset_between_two_calls(backend, remade):
    @torch.compiler.disable
    def body(model, x):
        h = x + model.count
        model.count.add_(1)
        return model.layers(h) + model.count

    def loss(run):
        model.count.fill_(5)
        first = run(x)
        model.count.zero_()
        return (first + run(x)).square().mean()

    model, x = Net(body, layers=mlp(6)), torch.randn(ROWS, 64)
    model.register_buffer("count", torch.zeros(64))
    _, expected = outcome(model, eagerly(model, loss))
    assert_same(outcome(model, eagerly(backend(model, budget="min"), loss))[1], expected)
    assert remade


def test_backward_is_followed_through_a_call_on_the_result_of_another(backend):
    model, x = followed_model()
    loss = lambda run: run(run(x)).square().mean()
    most, expected = outcome(model, eagerly(model, loss))
    peak, found = outcome(model, eagerly(backend(model, budget=most // 2), loss))
    assert_same(found, expected)
    assert peak <= most // 2


@pytest.mark.parametrize(
    ("end", "loss"),
    [
        (lambda h: (2 * h).view(2, -1, 64), lambda view: view.div_(2).sum()),
        (lambda h: torch.distributions.Normal(h, 1.0), lambda normal: normal.mean.sum()),
    ],
    ids=["a view that is changed", "an object"],
)
def test_backward_is_noticed_whatever_the_result_is(backend, end, loss):
    model, x = followed_model(end)
    with pytest.warns(UserWarning, match=LOSS_MAY_EXCEED), pytest.raises(memsave_fx.BudgetError):
        loss(backend(model, budget=5 * TENSOR // 2)(x)).backward()


def test_a_compiled_function_may_run_backward_itself():
    model, x = mlp(6), torch.randn(ROWS, 64)

    def train(x):
        (loss := model(x).square().mean()).backward()
        return loss

    most, expected = outcome(model, lambda: train(x))
    lean = torch.compile(train, backend="memsave", options={"budget": most * 4 // 5})
    for _ in range(3):
        peak, found = outcome(model, lambda: lean(x))
        assert_same(found, expected)
        assert peak <= most * 4 // 5
    model.zero_grad()
    with pytest.raises(memsave_fx.BudgetError):
        torch.compile(train, backend="memsave", options={"budget": TENSOR})(x)


def test_the_backward_of_a_gradient_penalty_is_followed(backend):
    model, x = followed_model()

    def penalty(run):
        given = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(run(given).sum(), given, create_graph=True)
        return gradient.square().sum()

    most, expected = outcome(model, eagerly(model, penalty))
    train = eagerly(backend(model, budget=most * 9 // 10), penalty)
    for _ in range(2):
        peak, found = outcome(model, train)
        assert_same(found, expected)
        assert peak <= most * 9 // 10


@pytest.mark.parametrize("end", ["retained", "none"])
def test_a_step_that_does_not_free_its_graph_leaks_nothing(backend, end):
    model, _ = followed_model()
    lean, storages = backend(model, budget="min"), []
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(ROWS, 64)
            storages.append(weakref.ref(x.untyped_storage()))
            loss = lean(x).square().mean()
            if end == "retained":
                loss.backward(retain_graph=True)
            del x, loss
        assert all(storage() is None for storage in storages)
    finally:
        gc.enable()


def test_a_weight_that_is_unfrozen_makes_a_new_path():
    table = nn.Embedding(20_000, 64).requires_grad_(False)
    body = torch.compiler.disable(lambda m, rows: m.layers(m.table(rows)).square().mean())
    model, rows = Net(body, table=table, layers=mlp(2)), torch.randint(20_000, (256,))
    train = memsave_fx.step(model, budget=2**21)
    for _ in range(3):
        model.zero_grad()
        assert peak_bytes(lambda: train(rows)) <= 2**21
    table.requires_grad_()
    with pytest.raises(memsave_fx.BudgetError):
        train(rows)


def test_a_step_that_draws_from_its_own_generator_is_not_refused():
    generator = torch.Generator()
    model, x = followed_model(lambda h: (h + torch.randn(64, generator=generator)).sum())
    with pytest.warns(UserWarning, match="went over the budget"):
        memsave_fx.step(model, budget=TENSOR)(x)
    assert model.layers[0].weight.grad is not None
