"""With Inductor's kernels. Each distinct one takes seconds to compile, so the models repeat."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx import MemsaveError
from memsave_fx.compat import private
from memsave_fx.fusion.inductor import Compiled, compile_function
from memsave_fx.tiling.calls import trace_function
from memsave_fx.tiling.find import find_loop
from memsave_fx.tiling.tiles import TileLoop
from tests import models
from tests.helpers import Net, frozen, image, step, step_peak
from tests.runtime.test_surroundings import after_writing
from tests.tiling.test_rules import results
from tests.tiling.test_tile import WORDS, entropy, language_model, tokens


@pytest.fixture
def kernels(monkeypatch):
    """The compiled functions that have run on real tensors."""
    ran, call = [], Compiled.__call__

    def recording(self, *tensors):
        ran.extend([self] * (not private.is_fake(tensors[0])))
        return call(self, *tensors)

    monkeypatch.setattr(Compiled, "__call__", recording)
    yield ran
    assert ran, "Inductor was not used"


def residual():
    """Smooth, because a ReLU at zero turns a rounding error into a different gradient."""
    conv = lambda: nn.Conv2d(8, 8, 3, padding=1, bias=False)
    block = lambda: nn.Sequential(conv(), nn.BatchNorm2d(8), nn.SiLU(True))
    blocks = (Net(lambda self, x: x + self.block(x), block=block()) for _ in range(12))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1)), image(8, 8, 32, 32)


def check(way, model, x, **options):
    eager, lean = copy.deepcopy(model), way(model, x, compiler="inductor", **options)
    for _ in range(2):
        found, expected = step(lean, model, [x]), step(eager, eager, [x])
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    return lean


def test_trains_as_eager_does_in_less_memory(way, device, kernels):
    model, x = residual()
    model, x = model.to(device), x.detach().to(device)
    lean = check(way, model, x)
    assert len(set(kernels)) <= 6
    assert step_peak(lean, model, x) < 0.75 * step_peak(model, model, x)


@pytest.mark.slow
def test_budget_holds_down_to_the_minimum(backend, kernels):
    model, x = residual()
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        backend(model, x, compiler="inductor", budget=1)(x)
    least = refusal.value.minimum
    assert least < 0.4 * step_peak(model, model, x)
    assert step_peak(backend(model, x, compiler="inductor", budget=least), model, x) <= least
    check(backend, model, x, budget=least)


@pytest.mark.slow
def test_masks_stay_one_bit(rewrite, kernels):
    model, x = models.chain(depth=24)
    lean = check(rewrite, frozen(model.eval()), x)
    assert step_peak(lean, model, x) < 5 * x.nbytes


def test_a_norm_after_a_sum_keeps_the_sum_and_not_its_terms(rewrite, kernels):
    def body(self, x):
        y = x
        for _ in range(8):
            x = x + self.product(y)
            y = F.layer_norm(x, (64,)).sin()
        return y

    model, x = Net(body, product=frozen(nn.Linear(64, 64))), image(512, 64)
    lean = check(rewrite, model, x, skip="recompute")
    assert step_peak(lean, model, x) < 14 * x.nbytes  # the terms alone would be 16


@pytest.mark.slow
def test_random_ops_replay(rewrite, kernels):
    model, x = residual()
    noise = Net(lambda _, x: x * torch.rand(x.size(0), 1, 1, 1))
    layers = (layer for block in model for layer in (noise, block))
    check(rewrite, nn.Sequential(*layers), x, budget="min")
    assert rewrite.replays("conv")


@pytest.mark.slow
def test_output_and_views_keep_eagers_layout(rewrite, kernels):
    blocks, x = residual()
    model = Net(lambda m, x: ((y := m.blocks(x)), y.view(8, -1).mean(1)), blocks=blocks[:4])
    assert check(rewrite, model, x)(x)[0].is_contiguous()
    assert "channels_last" in rewrite.graphs[0].code


def test_layout_stays_where_a_view_is_changed(rewrite):
    def body(self, x):
        y = self.conv(x)
        y.view(y.size(0), -1).mul_(2)
        return y

    check(rewrite, Net(body, conv=nn.Conv2d(3, 8, 1)), image())
    assert "channels_last" not in rewrite.graphs[0].code


def test_unused_output_leaves_its_weight_without_a_gradient(rewrite, kernels):
    body = lambda m, x: (F.silu(x * m.used), F.silu(x * m.unused))
    model = Net(body, used=nn.Parameter(torch.ones(21)), unused=nn.Parameter(torch.ones(21)))
    lean = rewrite(model, x := image(), compiler="inductor")
    lean(x)[0].sum().backward()
    assert model.unused.grad is None
    torch.testing.assert_close(model.used.grad, *torch.autograd.grad(model(x)[0].sum(), model.used))
    with pytest.raises(MemsaveError, match="no double backward"):
        torch.autograd.grad(lean(x)[0].sum(), x, create_graph=True)


def test_formula_keeps_only_its_input(rewrite, kernels):
    body = lambda m, x: ((x * m.scale).tanh() * x.sigmoid()).exp().sin() * (x * x + 1).sqrt()
    model, x = Net(body, scale=nn.Parameter(torch.ones(()))), image(64, 1024)
    assert step_peak(check(rewrite, model, x), model, x) < 0.4 * step_peak(model, model, x)


def test_tiles_are_compiled(rewrite, kernels, loops):
    model, x = language_model(entropy()).float(), tokens(1, 1024)
    assert step_peak(check(rewrite, model, x), model, x) < 0.8 * x.numel() * WORDS * 4
    assert len(kernels) > len(loops[0].tiles)


@pytest.mark.slow
def test_compiled_tiles_add_to_a_weights_gradient_in_place(kernels):
    def function(x, twice, turned):
        return ((x @ twice).tanh() @ twice + F.linear(x, turned) * twice.mean()).sin().sum(1)

    inputs = [image(50, 16), image(16, 16), image(16, 16)]
    trace = trace_function(function, inputs)
    tiled = TileLoop(find_loop(trace.ops, 0, 160), 160, partial(compile_function, mode=None))
    with torch.profiler.profile() as profile:
        found = results(lambda *inputs: trace.run(tiled.run, inputs), inputs, 1)
    torch.testing.assert_close(found, results(function, inputs, 1), rtol=1e-3, atol=1e-3)
    assert sum(event.name == "aten::addmm_" for event in profile.events()) == 3 * 5 - 2


def test_report_says_when_inductor_is_given_up(way):
    model, x = models.chain()
    with torch.autograd.graph.save_on_cpu():
        report = memsave_fx.explain(model, (x,), capture=way.name, compiler="inductor")
    assert any("without Inductor" in note for note in report.notes)


def test_kernels_come_from_the_cache_on_disk(kernels):
    x, counters = torch.randn(300), torch._dynamo.utils.counters
    first = compile_function(lambda x: [x.sin().exp()], [x], None)
    first(x)
    hits = counters["inductor"]["fxgraph_cache_hit"]
    second = Compiled(first._module, first._layouts, None)
    torch.testing.assert_close(second(x)[0], x.sin().exp())
    assert counters["inductor"]["fxgraph_cache_hit"] == hits + 1


def test_without_a_cpp_compiler(way, monkeypatch):
    model, x = models.chain()
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(MemsaveError, match=r"needs a C\+\+ compiler"),
    ):
        way(model, x, compiler="inductor")(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compiler": "tvm"}, "eager, inductor"),
        ({"compiler": "inductor", "inductor_mode": "fast"}, "max-autotune"),
        ({"inductor_mode": "default"}, "no effect without"),
    ],
)
def test_mistakes(way, options, message):
    model, x = models.chain()
    with pytest.raises(MemsaveError, match=message):
        way(model, x, **options)(x)


@pytest.mark.parametrize("is_tiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_write_before_backward_gives_eagers_gradients(rewrite, kernels, loops, is_tiled):
    model, x = (language_model(entropy()).float(), tokens(1, 1024)) if is_tiled else residual()
    found, expected = after_writing(rewrite, model, x, in_weights, compiler="inductor")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert bool(loops) == is_tiled


def in_weights(tensor):
    if isinstance(tensor, nn.Parameter):
        tensor.data.mul_(0.9).add_(0.01)


def test_ops_that_read_no_tensor_do_not_keep_the_rest_from_being_fused():
    def body(m, _):
        return (m.embed(torch.arange(512) + 0) * 2).sin().cos()

    model = Net(body, embed=nn.Embedding(512, 8))
    report = memsave_fx.explain(model, (torch.ones(1),), compiler="inductor")
    assert "fused" in report.code and not report.notes
