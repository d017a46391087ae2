"""With no budget: savings outside the graphs, and leaving alone what gains nothing."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import tv_tensors

import memsave_fx
from tests.helpers import Net, assert_same, frozen
from tests.steps import eagerly, mlp, outcome


def uncaptured(layers):
    return Net(torch.compiler.disable(lambda m, x: m.layers(x).mean()), layers=layers)


def normed(inplace=False):
    blocks = ((nn.Conv2d(8, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.ReLU(inplace)) for _ in range(8))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def images():
    return torch.randn(8, 8, 64, 64)


def check(model, x, most, **options):
    """Through `step`, from the first call on."""
    eager, expected = outcome(model, eagerly(model, lambda model: model(x)))
    train = memsave_fx.step(model, **options)
    for _ in range(3):
        peak, found = outcome(model, lambda: train(x))
        assert_same(found, expected)
        assert peak <= most * eager
    return train


def test_cheap_ops_are_recomputed_and_no_product(remade):
    train = check(uncaptured(normed()), images(), 0.7)
    assert set(remade) == {"native_group_norm", "relu"}
    assert {row.action for row in train.report.storages if row.op == "relu"} == {"recomputed"}


def test_a_relu_before_a_frozen_layer_keeps_a_mask(remade):
    blocks = ((nn.Conv2d(8, 8, 3, 1, 1), nn.ReLU(), nn.AvgPool2d(1)) for _ in range(12))
    layers = frozen(nn.Sequential(*(layer for block in blocks for layer in block)))
    layers[0].requires_grad_()
    check(uncaptured(layers), images(), 0.3)
    assert not remade


def test_second_derivatives_pass_through_masks_and_replays(backend):
    layers = normed()
    layers[6].requires_grad_(False)
    model, x = uncaptured(layers), images()

    def penalty(run):
        given = x.detach().requires_grad_()
        return torch.autograd.grad(run(given), given, create_graph=True)[0].square().sum()

    _, expected = outcome(model, eagerly(model, penalty))
    assert_same(outcome(model, eagerly(backend(model), penalty))[1], expected)


@pytest.mark.parametrize("options", [{"only": ()}, {"exclude": "layers"}])
def test_it_can_be_turned_off(options, remade):
    model, x = uncaptured(normed()), images()
    check(model, x, 1.01, **options)
    assert not remade


def test_a_small_weight_may_be_written_before_backward(backend, remade):
    model, x = uncaptured(normed()), images()
    norm = model.layers[1]

    def loss(run):
        norm.weight.data.fill_(1)
        result = run(x)
        norm.weight.data.fill_(3)
        return result

    _, expected = outcome(model, eagerly(model, loss))
    assert_same(outcome(model, eagerly(backend(model), loss))[1], expected)
    assert remade


class Labelled(torch.Tensor):
    """Like MONAI's: it hands its label on, in code that no tracer gets through."""

    seen = []  # noqa: RUF012

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and args and isinstance(args[0], cls):
            result.label = getattr(args[0], "label", None)
        return result


@pytest.mark.parametrize("budget", [None, "60%"])
def test_a_subclass_saves_as_a_plain_tensor_does_and_keeps_its_metadata(budget):
    model = Net(lambda m, x: m.layers(x).mean(), layers=normed(inplace=True))
    x = images().as_subclass(Labelled)
    x.label = "scan"
    Labelled.seen.clear()
    train = check(model, x, 0.7, budget=budget)
    assert not any(type(func).__name__ == "OpOverload" for func in Labelled.seen)
    assert train(x).label == "scan"


def test_torchvisions_images_save_too():
    model = Net(lambda m, x: m.layers(x).mean(), layers=normed())
    check(model, tv_tensors.Image(images()), 0.7)


def test_tiny_kernels_are_followed_only_in_a_trial(followed):
    model, x = uncaptured(mlp(8, 8, nn.GELU)), torch.randn(4, 8)
    train = memsave_fx.step(model)
    train(x)
    assert followed
    followed.clear()
    train(x)
    assert not followed


def test_many_graphs_that_gain_nothing_are_given_up_until_the_sizes_change(graphs):
    def turn(h):
        return layer(h).tanh()

    def solve(x):
        for _ in range(20):
            x = turn(x)
            if x.isnan().any():
                break
        return x.sum()

    layer, train = nn.Linear(8, 8), memsave_fx.step(solve)
    for rows, is_traced in ((4, True), (4, False), (64, True)):
        graphs.clear()
        x = torch.randn(rows, 8)
        assert_same(train(x), solve(x).detach())
        assert bool(graphs) == is_traced


def test_a_scalar_loss_that_holds_all_its_elements_is_counted():
    model, x = mlp(2), torch.randn(2048, 64)
    train = memsave_fx.step(lambda: F.mse_loss(model(x), x), skip="tile")
    train()
    peak, _ = outcome(model, train)
    assert train.report.peak == pytest.approx(peak, rel=0.02)


def test_a_budget_inside_a_step_with_none_is_held(backend):
    model, x = uncaptured(mlp(24)), torch.randn(1024, 64)
    eager, expected = outcome(model, eagerly(model, lambda model: model(x)))
    lean = backend(model, budget=eager * 3 // 5)
    peak, found = outcome(model, memsave_fx.step(torch.compiler.disable(lambda: lean(x))))
    assert_same(found, expected)
    assert peak <= eager * 3 // 5


def blocks_of(block, count=6):
    layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(count))

    @torch.compiler.disable
    def body(model, x):
        for layer in model.layers:
            x = block(layer, x)
        return x.mean()

    return Net(body, layers=layers), torch.randn(2048, 64)


@pytest.mark.parametrize("budget", [None, "min"])
def test_a_saved_tensor_may_be_given_other_data(budget):
    def binary(layer, x):
        h = F.gelu(x)
        result = layer(h)
        layer(x.sin()).cos()  # so that the tape looks at `h` first
        h.data = h.data.sign()
        return result

    check(*blocks_of(binary), 1.3, budget=budget)


@pytest.mark.parametrize("budget", [None, "min"])
def test_forward_derivatives_make_zeros_that_have_no_memory(budget):
    body = torch.compiler.disable(lambda m, x: torch.func.jvp(m.layers, (x,), (x,))[1].sum())
    check(Net(body, layers=mlp(3)), torch.randn(2048, 64), 1.2, budget=budget)


def test_a_write_in_a_later_graph_still_fails_autograds_check():
    @torch.compiler.disable
    def early(x):
        h = layer(F.gelu(layer(x)))
        return layer(h).sigmoid()

    def loss(x):
        y = early(x)
        y.mul_(3)
        for _ in range(100):
            y = y[:8] + 1
        return early(x).sum() + y.sum()

    layer = nn.Linear(64, 64)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        memsave_fx.step(loss)(torch.randn(2048, 64))


def test_the_caller_may_change_a_small_result(backend, remade):
    @torch.compiler.disable
    def body(model, x):
        h = model.first(x).tanh()
        mean = h.mean(0).detach()
        return model.second(h - mean).sin().sum(), mean

    def loss(run):
        result, mean = run(x)
        mean /= 2
        return result

    model, x = Net(body, first=nn.Linear(64, 64), second=nn.Linear(64, 64)), torch.randn(2048, 64)
    _, expected = outcome(model, eagerly(model, loss))
    assert_same(outcome(model, eagerly(backend(model), loss))[1], expected)
    assert remade


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_long_loop_keeps_nothing_more_alive_than_eager(mode):
    def loop(layer, x):
        with mode():
            for _ in range(100):
                x = x + layer(x).tanh()
        return layer(x)

    model, _ = blocks_of(loop, 1)
    check(model, torch.randn(256, 64), 1.05)


def test_a_compiled_teacher_leaves_the_savings_round_it(backend):
    teacher, layers = backend(mlp(1)), normed()

    @torch.compiler.disable
    def body(model, x):
        with torch.no_grad():
            target = teacher(x[0, 0]).mean()
        return model.layers(x).mean() - target

    check(Net(body, layers=layers), images(), 0.7)
