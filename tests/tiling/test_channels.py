"""Under a tight budget, batch norms go by channels together with the convolutions round them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.tiling.rules import takes_statistics
from tests.helpers import Net, frozen, image, step, step_peak
from tests.tiling.test_rules import check_loops
from tests.tiling.test_tile import assert_near, check, double


def inverted(norm=nn.BatchNorm2d, wide=160):
    """MobileNet's block, which is wide only inside."""
    return nn.Sequential(
        *(nn.Conv2d(8, wide, 1), norm(wide), nn.SiLU(True)),
        *(nn.Conv2d(wide, wide, 3, 2, 1, groups=wide), norm(wide), nn.SiLU(True)),
        *(nn.Conv2d(wide, 4, 1), nn.AdaptiveAvgPool2d(1)),
    )


def tiles_norms(loops):
    return any(takes_statistics(op) for tiled in loops for op in tiled.loop.body)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("channels", [48, 24, 7])
def test_every_loop_gives_eagers_results(dims, channels):
    def block(x, first, bias, scale, second):
        conv = getattr(F, f"conv{dims}d")
        y, mean, inverse = torch.native_batch_norm(
            conv(x, first, bias, padding=1), scale, bias, None, None, True, 0.0, 1e-5
        )
        return conv(y.tanh(), second, bias, 2, 1, groups=channels), mean, inverse

    first, second = ((channels, inputs, *(3,) * dims) for inputs in (2, 1))
    shapes = (3, 2, *(5,) * dims), first, (channels,), (channels,), second
    assert "native_batch_norm" in check_loops(block, [double(*shape) for shape in shapes])


def test_the_budget_goes_below_what_one_batch_norm_takes(way, loops, device):
    size = 32 if device == "cpu" else 256
    model, x = inverted().double().to(device), double(4, 8, size, size).detach().to(device)
    budget = 2 * (160 // 8) * x.nbytes  # its backward alone holds three of its inputs
    eager, lean = copy.deepcopy(model), way(model, x, budget=budget)
    for _ in range(2):  # with the running statistics and the counts of batches
        assert_near(step(lean, model, [x]), step(eager, eager, [x]))
    assert tiles_norms(loops)
    assert step_peak(lean, model, x) <= budget


def test_with_room_to_spare_the_bits_stay_eagers(backend, loops):
    model, x = inverted(), image(4, 8, 32, 32)
    backend.check(model, x)
    backend.check(model, x, budget=int(0.9 * step_peak(model, model, x)))
    assert not tiles_norms(loops)


@pytest.mark.parametrize(
    "norm",
    [
        lambda size: nn.BatchNorm2d(size, eps=0.1, momentum=0.7, affine=False),
        lambda size: nn.BatchNorm2d(size, track_running_stats=False),
        lambda size: frozen(nn.BatchNorm2d(size)),
    ],
)
def test_settings_of_the_norm(rewrite, loops, norm):
    check(rewrite, inverted(norm).double(), double(4, 8, 32, 32), budget="min")
    assert tiles_norms(loops)


def test_channels_last_and_a_width_that_is_no_whole_block(rewrite, loops):
    model = inverted(wide=168).double().to(memory_format=torch.channels_last)
    x = double(4, 32, 32, 8).detach().permute(0, 3, 1, 2).requires_grad_()
    check(rewrite, model, x, budget="min")
    assert tiles_norms(loops)


@pytest.mark.parametrize("affine", [True, False])
def test_running_statistics_stay_in_float32_under_autocast(rewrite, loops, affine):
    model, x = inverted(lambda size: nn.BatchNorm2d(size, affine=affine)), image(4, 8, 32, 32)
    eager, lean = copy.deepcopy(model), rewrite(model, x, budget="min")
    found, expected = (
        step(*pair, [x], lambda: torch.autocast("cpu")) for pair in ((lean, model), (eager, eager))
    )
    assert_near(found["buffers"], expected["buffers"], 1e-5)
    assert tiles_norms(loops) == affine


def test_a_norm_that_runs_twice_updates_its_statistics_in_order(rewrite, loops):
    model = Net(lambda self, x: self.block(x) * self.block(x + 1), block=inverted().double())
    check(rewrite, model, double(4, 8, 32, 32), budget="min")
    assert rewrite.recomputed
    assert not tiles_norms(loops)


def test_an_eager_call_of_the_same_norm_may_come_first(rewrite, loops):
    model, x = inverted().double(), double(4, 8, 32, 32)
    eager, lean = copy.deepcopy(model), rewrite(model, x, budget="min")
    found = step(lambda x: model(2 * x) * lean(x), model, [x])
    assert_near(found, step(lambda x: eager(2 * x) * eager(x), eager, [x]))
    assert tiles_norms(loops)


def test_second_derivatives(rewrite, loops):
    def derivatives(run):
        (first,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    model, x = inverted().double(), double(2, 8, 32, 32)
    assert_near(derivatives(rewrite(model, x, budget="min")), derivatives(model))
    assert tiles_norms(loops)


def test_max_pooling_in_tiles_picks_eagers_element_among_equals(rewrite, loops):
    model = Net(lambda _, x: F.max_pool2d((x * x).sqrt() * x, 3, 2, 1).sum(1))
    x = torch.randint(1, 4, (8, 16, 48, 48)).float().requires_grad_()
    check(rewrite, model, x, tolerance=0, budget="min")
    assert any("max_pool" in op.kernel.name for tiled in loops for op in tiled.loop.body)


def test_report_names_what_is_tiled():
    report = memsave_fx.explain(inverted(), (image(4, 8, 32, 32),), budget="min")
    assert {row.action for row in report.storages if row.module in ("0", "1", "2")} == {"tiled"}


def test_no_region_gathers_weights_that_a_norm_standardises(rewrite, loops):
    def body(self, x):
        for weight in self.weights:
            standard = F.batch_norm(weight.view(1, 128, -1), None, None, training=True)
            x = F.conv2d(x, standard.view(128, 128, 3, 3) / 34, padding=1).tanh()
        return x.mean()

    weights = nn.ParameterList(torch.randn(128, 128, 3, 3) for _ in range(3))
    check(rewrite, Net(body, weights=weights).double(), double(8, 128, 16, 16), budget="min")
    assert loops
    assert not any(takes_statistics(op) for tiled in loops for op in tiled.loop.before)
