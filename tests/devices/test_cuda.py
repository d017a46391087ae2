"""What only a real GPU can show."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import memsave_fx
from memsave_fx import ops
from memsave_fx.devices import checks
from memsave_fx.meter import peak_bytes
from memsave_fx.ops import bits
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


def test_checks_do_not_wait_for_the_gpu_once_they_have_passed(way):
    model, x = on_gpu(*stack(linear, norm, nn.Dropout))
    eager, lean = copy.deepcopy(model), way(model, x, **LEANEST)
    assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    with never_waiting():
        for _ in range(3):
            gradient(lean, x)
    assert way.replays("linear")


@contextlib.contextmanager
def never_waiting():
    """The GPU is kept busy, and must still be when the block is over."""
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


def test_a_check_that_fails_later_stops_the_next_step(rewrite):
    model, x = on_gpu(*stack(linear, norm, nn.SiLU))
    lean = rewrite(model, x, **LEANEST)

    def spoilt(match):
        loss = lean(x).sum()
        for weight in model.parameters():
            weight.data.mul_(2)
        torch.cuda._sleep(10**9)
        with pytest.raises(memsave_fx.MemsaveError, match=match):
            loss.backward()
            torch.cuda.synchronize()
            lean(x)

    spoilt("gradients of this step are wrong")
    gradient(lean, x)
    spoilt("gradients of the step before are wrong")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tiled_loss_does_not_wait_for_the_gpu(dtype, loops):
    head = nn.Linear(256, 32000, bias=False).to("cuda", dtype)
    x, labels = torch.randn(8192, 256).to(head.weight), torch.randint(32000, (8192,)).cuda()
    loss = lambda: F.cross_entropy(head(x).float(), labels)
    expected = torch.autograd.grad(loss(), head.weight)[0].float()
    train = memsave_fx.step(loss)
    for _ in range(3):
        train(), head.zero_grad()
    with never_waiting():
        train()
    assert (head.weight.grad - expected).norm() < 0.01 * expected.norm()
    assert peak_bytes(train, "cuda") < 0.25 * peak_bytes(lambda: loss().backward(), "cuda")
    assert loops


@pytest.mark.parametrize("count", [2, 1000, 3_000_000])
def test_a_fingerprint_shows_any_change(count):
    x = torch.randn(count, device="cuda")
    nudged = x.clone()
    nudged[-1] = x[-1].nextafter(x[0])
    same, *others = map(checks.fingerprint, (x.clone(), -x, 2 * x, x.roll(1), nudged))
    assert checks.fingerprint(x).equal(same)
    assert not any(map(same.equal, others))


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
@pytest.mark.parametrize("count", [8, 13, 4096, 100_003])
def test_a_mask_takes_one_kernel_each_way(dtype, count):
    pytest.importorskip("triton")
    tiny = torch.finfo(dtype).tiny / 2
    odd = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, tiny, -tiny, 1], dtype=dtype)
    x, grad = (odd[torch.randint(8, (count + 1,))].cuda()[1:] for _ in range(2))
    (expected,) = torch.autograd.grad(x.requires_grad_().relu(), x, grad)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        (found,) = torch.autograd.grad(ops.relu_bitmask(x), x, grad)
    assert_same(found.view(torch.uint8), expected.view(torch.uint8))
    names = [event.name for event in trace.events() if "bit" in event.name.partition("::")[2]]
    assert names == ["memsave::pack_bits", "memsave::unpack_bits"]
    packed, layout = bits.pack_nonzero(x.detach())
    assert_same(packed.cpu(), bits.pack_nonzero(x.detach().cpu())[0])
    assert_same(bits.unpack(packed, layout, dtype), x.bool().to(dtype))


def test_a_mask_is_unpacked_from_bits_with_gaps():
    pytest.importorskip("triton")
    packed = torch.randint(256, (6, 5), dtype=torch.uint8)
    layout = bits.Strided(torch.Size((6, 8)), (8, 1))
    expected = bits.unpack(packed[:, 2].contiguous(), layout)
    assert_same(bits.unpack(packed.cuda()[:, 2], layout).cpu(), expected)
