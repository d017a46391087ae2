"""Recomputing saves memory, and cannot be seen in any other way."""

import copy
import gc
import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import memsave_fx
from tests import models
from tests.helpers import Net, assert_same, image, loss_of, products, step, step_peak

LEANEST = {"budget": "min"}


def gelu(_, x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def formula():
    layers = (layer for _ in range(6) for layer in (nn.Linear(64, 64), Net(gelu)))
    return nn.Sequential(*layers, nn.Linear(64, 1)), image(2048, 64)


@pytest.mark.parametrize(
    ("build", "most"),
    [
        *((models.chain, 0.75), (models.residual, 0.75), (models.unet, 0.85)),
        *((models.densenet, 0.55), (models.tied, 0.65), (formula, 0.5)),
    ],
)
def test_default_recomputes_what_is_cheap_and_no_product(way, build, most):
    model, x = build()
    lean = way.check(model, x)
    assert step_peak(lean, model, x) < most * step_peak(model, model, x)
    assert products(lean, x) == products(model, x)


@pytest.mark.parametrize("options", [{"skip": "recompute"}, {"only": "relu"}, {"exclude": "*"}])
def test_can_be_turned_off(way, options):
    way.check(*models.chain(), **options)
    assert way.graphs
    assert not way.recomputed


def test_excluded_module_is_not_replayed(way):
    way.check(*models.chain(), exclude="3", **LEANEST)
    assert way.replays("recompute_2_")
    assert not way.replays("recompute_3_")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_dtypes_and_channels_last(way, dtype, device):
    model, x = models.residual()
    to = {"device": device, "dtype": dtype, "memory_format": torch.channels_last}
    way.check(model.to(**to), x.to(**to), **LEANEST)
    assert way.replays("batch_norm")


def noisy(_, x):
    return (x * torch.rand_like(x) + torch.randn(32, device=x.device)).sin()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Dropout, "dropout"),
        (partial(Net, lambda _, x: F.dropout2d(x, 0.5).sin()), "dropout2d"),
        (partial(Net, noisy), "rand"),
    ],
)
def test_random_ops_replay(way, layer, name, device):
    model, x = models.chain(layer)
    way.check(model.to(device), x.to(device), **LEANEST)
    assert way.replays("conv")
    assert way.replays(name)


def test_op_with_its_own_generator_is_not_replayed(rewrite):
    body = lambda m, x: (x * torch.rand(x.shape, generator=m.generator)).sin()
    rewrite.check(*models.chain(lambda: Net(body, generator=torch.Generator())), **LEANEST)
    assert rewrite.recomputed
    assert not rewrite.replays("rand")


@pytest.mark.parametrize("options", [{}, LEANEST])
def test_autocast_is_restored(way, options):
    way.check(*models.tied(), context=partial(torch.autocast, "cpu"), **options)
    assert way.replays("gelu")


def test_default_lets_go_of_autocasts_casts_without_a_second_product(way):
    layers = (layer for _ in range(8) for layer in (nn.LayerNorm(64), nn.Linear(64, 64)))
    body = lambda m, x: sum(m.layers[i + 1](m.layers[i](x)).float().mean() for i in range(0, 16, 2))
    model, x = Net(body, layers=nn.ModuleList(layers)), image(2048, 64)
    cast = lambda run: torch.autocast("cpu")(lambda x: run(x))
    lean = way.check(model, x, context=partial(torch.autocast, "cpu"))
    assert way.replays("linear")
    assert step_peak(cast(lean), model, x) < 0.8 * step_peak(cast(model), model, x)


def test_attention_backend_is_restored(way):
    body = lambda _, x: F.scaled_dot_product_attention(x, x, x)
    way.check(
        *models.chain(partial(Net, body)), context=partial(sdpa_kernel, SDPBackend.MATH), **LEANEST
    )
    assert way.replays("attention")


@pytest.mark.parametrize("mask", ["none", "causal", "bool", "float"])
def test_dropout_inside_attention_is_reached(way, mask):
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "bool": {"attn_mask": torch.rand(32, 32) < 0.1},
        "float": {"attn_mask": torch.randn(32, 32)},
    }.get(mask, {})
    body = lambda _, x: F.scaled_dot_product_attention(x, x * 2, x + 1, dropout_p=0.2, **options)
    way.check(*models.chain(partial(Net, body), depth=4), swaps={"dropout_bitmask"})


def test_hooks_fire_as_often_as_in_eager(way):
    (model, x), calls = models.chain(), []
    model[3][0].register_forward_hook(lambda *_: calls.append("forward"))
    model[4][0].weight.register_hook(lambda _: calls.append("backward"))
    way(model, x, **LEANEST)(x).sum().backward()
    assert calls == ["forward", "backward"]
    assert way.replays("conv")


def test_buffer_that_the_graph_changes_is_no_source(way):
    def body(self, x):
        self.level.add_(1)
        return (x + self.level).sin()

    model, x = models.chain(lambda: Net(body, level=nn.Buffer(torch.zeros(32))))
    eager, lean = copy.deepcopy(model), way(model, x, **LEANEST)
    twice = lambda run: lambda x: run(x) + run(x * 2)
    assert_same(step(twice(lean), model, [x]), step(twice(eager), eager, [x]))
    assert way.recomputed


def test_value_read_before_an_inplace_op_is_replayed_as_it_was(way):
    def body(_, x):
        y = x * 2
        early = (y + 1).sin()
        y[:, :4].mul_(3)
        y += early
        return y.cos()

    way.check(*models.chain(partial(Net, body)), **LEANEST)
    assert way.replays("iadd") or way.replays("mul_")


def test_caller_may_change_the_output(way):
    model, x = models.chain()
    model[-1] = Net(lambda _, x: ((y := x * 2), (y + 1).sin()))

    def changing(run):
        def call(x):
            first, second = run(x)
            return first.add_(1), second

        return call

    eager = copy.deepcopy(model)
    assert_same(step(changing(way(model, x)), model, [x]), step(changing(eager), eager, [x]))
    assert way.recomputed


def test_changing_a_weight_that_eager_saves_raises(way):
    model, x = models.chain()
    loss = way(model, x)(x).sum()
    with torch.no_grad():
        model[2][1].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert way.replays("2_1_batch_norm")


@pytest.mark.parametrize("options", [{}, LEANEST])
def test_retained_partial_and_double_backward(way, options):
    def scenario(run, model):
        loss, some = run(x).square().sum(), model.blocks[4][0].weight
        found = [torch.autograd.grad(loss, t, retain_graph=True) for t in (some, x, some)]
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return found, torch.autograd.grad(loss_of(grad), (x, some))

    model, x = models.residual()
    eager = copy.deepcopy(model)
    assert_same(scenario(way(model, x, **options), model), scenario(eager, eager))
    assert way.recomputed


def test_retained_graph_does_not_fill_up(way):
    model, x = models.chain(depth=16)
    lean = way(model, x, **LEANEST)
    retaining = lambda x: (loss := lean(x).sum(), torch.autograd.grad(loss, x, retain_graph=True))[
        0
    ]
    assert step_peak(retaining, model, x) < 0.5 * step_peak(model, model, x)


def test_two_heads_with_a_backward_each(way):
    def scenario(run):
        first, second = run(x)
        return torch.autograd.grad(first.sum(), x), torch.autograd.grad(second.sum(), x)

    (a, x), (b, _) = models.chain(), models.chain()
    model = Net(lambda m, x: (m.a(x), m.b(x)), a=a, b=b)
    assert_same(scenario(way(model, x, **LEANEST)), scenario(model))
    assert way.recomputed


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_waits_for_the_garbage_collector(way, backward):
    model, x = models.residual()
    lean = way(model, x, **LEANEST)
    lean(x * 1).sum().backward()
    gc.disable()
    try:
        given = x * 1
        storage = weakref.ref(given.untyped_storage())
        loss = lean(given).sum()
        del given
        assert storage() is not None
        if backward:
            loss.backward()
        else:
            del loss
        assert storage() is None
    finally:
        gc.enable()


def pure(_, x):
    return x.sin() * x if x.dim() == 4 else x


def counts(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return pure(self, x)


def updates(self, x):
    self.total.add_(x.detach().sum())
    return pure(self, x)


def reads_a_value(self, x):
    return pure(self, x) if x.sum() > 0 else x.cos()


@pytest.mark.parametrize("body", [pure, counts, updates, reads_a_value])
def test_opaque_module_is_replayed_only_if_seen_to_be_safe(rewrite, body):
    model, x = models.chain(lambda: Net(body, total=nn.Buffer(torch.zeros(1))))
    rewrite.check(model, x, **LEANEST)
    assert rewrite.replays("conv") or rewrite.replays("batch_norm")
    assert ("recompute_2_3" in rewrite.recomputed) == (body is pure)
    assert getattr(model[2][3], "calls", 2) == 2


def test_opaque_module_is_replayed_as_it_was_in_the_forward_pass(rewrite):
    def scenario(run, model):
        torch.manual_seed(0)
        weights = {name: weight * 2 for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(run.train(), weights, (x,)).square().sum()
        run.eval()
        return torch.autograd.grad(loss, list(model.parameters()))

    model, x = models.encoder_decoder()
    eager = copy.deepcopy(model)
    assert_same(scenario(rewrite(model, x, **LEANEST), model), scenario(eager, eager))
    assert rewrite.recomputed


def test_plan_stays_right_when_a_view_becomes_a_copy(rewrite):
    def body(_, x):
        y = (x * 2)[:, :, :, :32]
        y.reshape(-1).mul_(3)  # changes `y` only if nothing was sliced off
        return F.pad(y.sin(), (0, x.size(3) - y.size(3)))

    model, x = models.chain(partial(Net, body))
    eager, lean = copy.deepcopy(model), rewrite(model, x)
    for given in (x, image(8, 8, 32, 40)):
        assert_same(step(lean, model, [given]), step(eager, eager, [given]))
    assert rewrite.graphs[0] is rewrite.graphs[1]
    assert rewrite.recomputed


def test_report_says_what_is_recomputed(way):
    model, x = models.chain()
    report = memsave_fx.explain(model, (x,), capture=way.name)
    assert ("2.1", "recomputed") in {(row.module, row.action) for row in report.storages}
    assert ("2.0", "kept") in {(row.module, row.action) for row in report.storages}
