"""Convolutions, pools, padding and upsampling in space, with halos."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.ops.guard import GuardPolicy
from memsave_fx.tiling.calls import trace_function
from memsave_fx.tiling.find import loops_through
from memsave_fx.tiling.tiles import TileLoop
from tests.helpers import Net, frozen, image, step_peak
from tests.steps import outcome
from tests.tiling.test_rules import check_loops
from tests.tiling.test_tile import assert_near, check, double


def random_layer(chance, dims):
    """A function of a tensor with two channels and of a weight."""
    size, step, gap = chance.randint(1, 4), chance.randint(1, 3), chance.randint(1, 2)
    pad, is_ceiled = chance.randint(0, size // 2), chance.random() < 0.5
    wide, extra = chance.randint(0, 3), chance.randrange(step)
    ends = [chance.randint(-1, 2) for _ in range(2 * dims)]
    of = lambda name: getattr(F, f"{name}{dims}d")
    taps = lambda w: w[(..., *[slice(size)] * dims)]
    smooth = chance.choice([["linear"], ["bilinear", "bicubic"], ["trilinear"]][dims - 1])
    mode = chance.choice(["constant", "reflect", "replicate"])
    return chance.choice(
        [
            lambda x, w: of("conv")(x, taps(w), None, step, wide, gap),
            lambda x, w: of("conv")(x, taps(w)[:, :1], w.flatten()[:2], 1, "same", 2, groups=2),
            lambda x, w: of("conv_transpose")(x, taps(w), None, step, wide, extra, 1, gap),
            lambda x, w: of("max_pool")(x, size, step, pad, gap, ceil_mode=is_ceiled),
            lambda x, w: of("avg_pool")(x, size, step, pad, is_ceiled, gap == 1),
            lambda x, w: F.pad(x, ends, mode),
            lambda x, w: F.interpolate(x, scale_factor=2 * gap),
            lambda x, w: F.interpolate(x, scale_factor=2, mode=smooth),
            lambda x, w: x[:, :, pad::step],
            lambda x, w: x + of("conv")(x, w[(..., *[slice(3)] * dims)], padding=1),
        ]
    )


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(n, marks=pytest.mark.slow) for n in range(24, 400))]
)
def test_random_chains_have_eagers_derivatives(seed):
    chance = random.Random(seed)
    dims = chance.choice([1, 1, 2, 2, 3])
    layers = [random_layer(chance, dims) for _ in range(4 - dims)]

    def chain(x, weight):
        results = [x.sin()]
        for layer in layers:
            results.append(layer(results[-1], weight).tanh())
        return results[-1], results[1].sum()

    sizes = [chance.randint(*[(90, 130), (23, 30), (9, 12)][dims - 1]) for _ in range(dims)]
    inputs = [double(1, 2, *sizes), (double(2, 2, *[4] * dims) / 4).detach().requires_grad_()]
    assert "tanh" in check_loops(chain, inputs, orders=1 + seed % 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.max_pool2d(x, 2, return_indices=True),
        lambda x: F.adaptive_avg_pool2d(x, 5),
    ],
)
def test_an_op_that_depends_on_where_a_tile_lies_does_not_slide(function):
    tiled = check_loops(lambda x: function(x.sin()), [double(2, 2, 12, 12)])
    assert not [name for name in tiled if "slides" in name]


def slides(loops):
    return any(tiled.loop.has_windows for tiled in loops)


@pytest.mark.parametrize("shape", [(40_000,), (200, 200), (400, 10, 10)], ids=str)
def test_one_huge_sample_is_no_floor(way, loops, shape):
    kinds = (getattr(nn, f"{kind}{len(shape)}d") for kind in ("Conv", "AvgPool", "ConvTranspose"))
    conv, pool, transposed = kinds
    layers = conv(1, 24, 3, padding=1), nn.GELU(), pool(2), conv(24, 24, 3, padding=2, dilation=2)
    net = nn.Sequential(*layers, nn.ReLU(True), transposed(24, 1, 2, 2))
    model, x = Net(lambda self, x: F.mse_loss(self.net(x), x), net=net), image(1, 1, *shape)
    budget = step_peak(model, model, x) // 3
    assert step_peak(check(way, model, x, budget=budget, tolerance=1e-4), model, x) <= budget
    assert slides(loops)


def test_the_minimum_of_a_step_with_a_break_works_when_it_is_given():
    def loss(model):
        hidden = model[0](x)
        torch._dynamo.graph_break()
        return model[1](hidden).square().mean()

    wide = lambda: (nn.Conv2d(4, 32, 3, padding=1), nn.GELU(), nn.Conv2d(32, 4, 3, padding=1))
    model, x = nn.Sequential(nn.Sequential(*wide()), nn.Sequential(*wide())), image(1, 4, 160, 160)
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        memsave_fx.step(lambda: loss(model), budget=20_000)()
    for budget in (refusal.value.minimum, 2 * refusal.value.minimum):
        assert outcome(model, memsave_fx.step(lambda: loss(model), budget=budget))[0] <= budget


NORMS = {
    "group": lambda size: nn.GroupNorm(4, size),
    "group without weights": lambda size: nn.GroupNorm(2, size, eps=0.1, affine=False),
    "instance": lambda size: nn.InstanceNorm2d(size, affine=True),
    "batch": lambda size: nn.BatchNorm2d(size, momentum=0.3),
}


def normalised_net(norm):
    block = lambda: (norm(16), nn.SiLU(), nn.Conv2d(16, 16, 3, padding=1))
    return nn.Sequential(nn.Conv2d(16, 16, 1), *block(), *block(), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("name", NORMS)
def test_a_norms_statistics_are_a_pass_of_their_own(rewrite, loops, name):
    model, x = normalised_net(NORMS[name]).double(), double(2, 16, 128, 48)
    lean = check(rewrite, model, x, budget="min")
    assert slides(loops)
    assert not any("norm" in op.kernel.name for tiled in loops for op in tiled.loop.before)

    def derivatives(run):
        (first,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    assert_near(derivatives(lean), derivatives(model))


def test_a_large_mean_does_not_spoil_the_variance(rewrite, loops):
    model = frozen(normalised_net(NORMS["group"]))
    model[0].bias += 100
    check(rewrite, model, image(1, 16, 128, 96), budget="min", tolerance=1e-3)
    assert slides(loops)


def test_a_write_through_data_shows_in_the_rows_of_a_halo_too():
    def two(x, wide, narrow):
        return (F.conv1d(x, wide, padding=1) + F.conv1d(x, narrow)).sin()

    def gradients(run):
        x, *weights = (tensor.detach().clone().requires_grad_() for tensor in inputs)
        loss = run(x, *weights).sum()
        x.data.mul_(3)
        return torch.autograd.grad(loss, weights)

    inputs = [double(1, 1, 40), double(64, 1, 3), double(64, 1, 1)]
    trace = trace_function(two, inputs)
    loop = next(loop for loop in loops_through(trace.ops, 0, trace.ops[0].results[0]) if loop.halo)
    tiled = TileLoop(loop, 1, policy=GuardPolicy(share=1))
    assert_near(gradients(lambda *given: trace.run(tiled.run, given)), gradients(two))


def test_a_norm_that_changes_the_layout_is_not_split(rewrite):
    norm = nn.InstanceNorm2d(16)
    model = nn.Sequential(nn.Conv2d(16, 16, 1), norm, nn.Dropout(), nn.Conv2d(16, 16, 3)).double()
    x = double(2, 128, 48, 16).detach().permute(0, 3, 1, 2).requires_grad_()
    check(rewrite, model.to(memory_format=torch.channels_last), x, budget="min")
