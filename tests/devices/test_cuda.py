"""What only a real GPU can show."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import memsave_fx
from memsave_fx.meter import peak_bytes
from memsave_fx.trace import probe
from tests.helpers import Net, assert_same, step, step_peak, trace_of
from tests.runtime.test_surroundings import LEANEST, linear, norm, stack

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(model, x):
    return model.cuda(), x.detach().repeat(16, 1).cuda().requires_grad_()


def gradient(run, x):
    return torch.autograd.grad(run(x).square().sum(), x)[0]


@pytest.fixture
def nothing_probed(monkeypatch):
    monkeypatch.setattr(probe, "_measured", {})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("p", [0.1, 0.15, 0.3, 0.6])
def test_dropout_of_a_transposed_tensor_replays(way, p, dtype):
    body = lambda _, x: F.dropout(x.tanh().t(), p).sin().t()
    model, x = on_gpu(*stack(linear, lambda: Net(body)))
    way.check(model.to(dtype), x.to(dtype), **LEANEST)
    assert way.replays("dropout")


def test_attention_replays_in_its_order_of_kernels_and_with_grouped_queries(way):
    def body(_, x):
        query = x.view(8, 4, -1, 32)
        found = F.scaled_dot_product_attention(query, query[:, :2], query[:, 2:], enable_gqa=True)
        return found.reshape(x.shape)

    model, x = on_gpu(*stack(linear, lambda: Net(body)))
    model, x = model.half(), x.half()
    order = lambda: sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True)
    way.check(model, x, context=order, **LEANEST)
    assert way.replays("attention")
    assert memsave_fx.explain(model, (x,), capture=way.name).stopped is None


def test_probes_survive_attention_with_dropout_and_sampling(rewrite, nothing_probed):
    def body(_, x):
        heads = x.view(8, 4, -1, 32)
        x = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1).reshape(x.shape)
        return x * torch.multinomial(x.softmax(-1), 1)

    model, x = on_gpu(*stack(linear, lambda: Net(body), norm))
    assert gradient(rewrite(model, x, **LEANEST), x).isfinite().all()
    torch.cuda.synchronize()


def test_step_on_a_side_stream_is_replayed_there(way):
    model, x = on_gpu(*stack(linear, norm, nn.SiLU))
    expected, lean, side = gradient(model, x), way(model, x, **LEANEST), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # which a replay on another stream would overtake
        loss = lean(x).square().sum()
    torch.cuda.current_stream().wait_stream(side)
    assert_same(torch.autograd.grad(loss, x)[0], expected)
    assert way.replays("linear")


def test_probes_leave_no_workspace_of_their_own(rewrite, nothing_probed):
    model, x = on_gpu(*stack(linear, norm, nn.SiLU))
    gradient(model, x)  # cuBLAS now has its workspace for both threads
    before = torch.cuda.memory_allocated()
    rewrite(model, x, **LEANEST)
    assert probe._measured
    assert torch.cuda.memory_allocated() == before


def test_budget_holds_with_the_algorithms_that_cudnn_searches_for(rewrite, nothing_probed):
    layers = (layer for _ in range(12) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.SiLU()))
    model, x = nn.Sequential(*layers).cuda(), torch.randn(16, 32, 61, 61, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        budget = memsave_fx.explain(model, (x,), capture="rewrite", **LEANEST).budget
        assert step_peak(rewrite(model, x, budget=budget), model, x) <= budget


def test_workspace_is_the_peak_of_a_kernel(nothing_probed):
    x = torch.randn(64, 8192, device="cuda")
    observed = trace_of(lambda x: x.sort(), x)
    (observed,) = probe.measure_workspaces([observed], 2**30)
    assert observed.peak == pytest.approx(peak_bytes(x.sort, "cuda"), rel=0.02)


def test_probe_that_runs_out_of_memory_is_tried_again(nothing_probed):
    x = torch.randn(2**13, 2**13, device="cuda")
    observed = trace_of(lambda x: x.cumsum(0), x)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.warns(UserWarning, match="ran out of memory"):
            (observed,) = probe.measure_workspaces([observed], 2**32)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert not probe._measured
    (observed,) = probe.measure_workspaces([observed], 2**32)
    assert probe._measured


def test_first_call_inside_a_capture(rewrite, nothing_probed):
    model, x = on_gpu(*stack(linear, norm, nn.SiLU))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = gradient(model, x)
    lean = memsave_fx.rewrite(model, **LEANEST)
    with torch.cuda.graph(graph, stream=side):
        found = gradient(lean, x)
    graph.replay()
    assert_same(found, expected)
    assert rewrite.recomputed


def test_autocast_is_restored(way):
    way.check(*on_gpu(*stack(linear, norm)), context=lambda: torch.autocast("cuda"), **LEANEST)
    assert way.replays("linear")


def test_checks_wait_for_the_gpu_once(way):
    model, x = on_gpu(*stack(linear, norm, nn.Dropout))
    eager, lean = copy.deepcopy(model), way(model, x, **LEANEST)
    assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            gradient(lean, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1
