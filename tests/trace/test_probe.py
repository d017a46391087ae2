"""A probe runs only what is safe on zeros, and leaves nothing behind."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.compat import modes, private
from memsave_fx.trace import probe
from memsave_fx.trace.recorder import Recorder
from memsave_fx.trace.traits import Trait, traits_of
from tests.helpers import Net, assert_same, image, saved_bytes, trace_of

aten = torch.ops.aten


@pytest.fixture
def probed(monkeypatch):
    """The kernels that have been run, starting with nothing known."""
    ran, run = [], probe._probe
    monkeypatch.setattr(probe, "_measured", {})
    monkeypatch.setattr(probe, "_probe", lambda s, gpus: ran.append(s.func) or run(s, gpus))
    return ran


def workspace(step, name):
    return max(kernel.workspace for kernel in step.kernels if kernel.name == name)


def test_kernels_that_check_values_or_sizes_are_not_run(probed):
    def body(self, x):
        chances = self.lstm(x)[0].softmax(-1)[0]
        torch._assert_async((chances >= 0).all())
        chosen = chances.gather(1, torch.multinomial(chances, 1))
        return chosen.repeat_interleave(self.repeats, dim=0, output_size=8).sum()

    model = Net(body, lstm=nn.LSTM(8, 8), repeats=nn.Buffer(torch.full((4,), 2)))
    memsave_fx.rewrite(model, (image(3, 4, 8),), budget="min")
    names = " ".join(map(str, probed))
    assert "softmax" in names
    assert not [word for word in ("assert", "multinomial", "interleave", "rnn") if word in names]


def test_kernel_that_is_not_run_is_taken_to_copy_everything(probed):
    x = image(64, 64)
    step = trace_of(lambda x: x.logcumsumexp(0), x)
    (step,) = probe.measure_workspaces([step], 2**30)
    assert workspace(step, "logcumsumexp") == 2 * x.nbytes


def test_random_kernel_leaves_the_generator_alone(probed):
    step = trace_of(lambda x: F.dropout(x), image(64, 64))
    state = torch.get_rng_state()
    (step,) = probe.measure_workspaces([step], 2**30)
    assert aten.bernoulli_.float in probed
    assert_same(torch.get_rng_state(), state)


def test_running_out_of_memory_is_told_and_not_remembered(probed, monkeypatch):
    def fail(signature, gpus):
        raise torch.OutOfMemoryError

    x = image(64, 64)
    first, second = (trace_of(lambda x: x.cumsum(0), x) for _ in range(2))
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="ran out of memory"):
        patch.setattr(probe, "_probe", fail)
        (first,) = probe.measure_workspaces([first], 2**30)
    (second,) = probe.measure_workspaces([second], 2**30)
    assert workspace(second, "cumsum") < workspace(first, "cumsum") == 2 * x.nbytes


def test_nothing_is_run_while_a_cuda_graph_is_captured(probed, monkeypatch):
    monkeypatch.setattr(modes, "is_capturing", lambda: True)
    step = trace_of(lambda x: x.cumsum(0), image(64, 64))
    (step,) = probe.measure_workspaces([step], 2**30)
    assert not probed
    assert workspace(step, "cumsum") > 0


@pytest.mark.parametrize("sizes", [(50, 16, 64, 64), (20, 8, 1000, 16), (3, 2, 5, 7)])
def test_what_an_lstm_saves_is_bounded(sizes):
    steps, batch, inputs, hidden = sizes
    model, x = nn.Sequential(nn.LSTM(inputs, hidden)), image(steps, batch, inputs)
    kept = trace_of(model, x).kept.values()
    real = saved_bytes(lambda: model(x), x, *model.parameters())
    assert real <= sum(storage.nbytes for storage in kept) < 2 * real


def test_attention_on_a_gpu_has_its_seed_on_the_host_and_may_group_queries():
    with private.FakeTensorMode(), Recorder() as recorder:
        query, key = (torch.empty(2, n, 64, 64, device="cuda", dtype=torch.half) for n in (4, 2))
        made = aten._scaled_dot_product_efficient_attention(query, query, query, None, True, 0.1)
        aten._scaled_dot_product_flash_attention(query, key, key)
    assert [tensor.device.type for tensor in made] == ["cuda", "cuda", "cpu", "cpu"]
    assert recorder.step.kernels[-1].is_heavy


@pytest.mark.parametrize(
    ("op", "is_heavy"),
    [
        *((op, True) for op in (aten.addmm, aten.convolution_backward, aten.linalg_cholesky_ex)),
        *((op, False) for op in (aten.upsample_bilinear2d, aten.linalg_vector_norm, aten.gelu)),
    ],
)
def test_heavy_kernels_go_by_the_table(op, is_heavy):
    assert (Trait.HEAVY in traits_of(op.default)) == is_heavy


def test_a_write_to_part_of_a_large_tensor_is_not_taken_to_copy_all_of_it():
    def body(_, x):
        large = x.repeat(1, 500)
        large[:, :1].copy_(x)
        return large

    x = torch.randn(1000, 1, requires_grad=True)
    step = trace_of(Net(body), x)
    copy = next(kernel for kernel in step.kernels if kernel.name == "copy_")
    assert probe.cautious_workspace(copy) == 2 * x.nbytes
