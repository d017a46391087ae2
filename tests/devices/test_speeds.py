import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.devices.speeds import gpu_named
from tests.helpers import Net


def test_a_model_gets_the_plan_that_suits_the_card():
    """Beside its products, a pass over memory is nearly free on a CPU, and dear on an H100."""

    def body(m, x):
        for layer in m.layers:
            x = sum(range(24), layer(x).sin())
        return x.sum()

    with torch.device("meta"):
        model = Net(body, layers=nn.ModuleList(nn.Linear(1024, 1024) for _ in range(12)))
        x = torch.randn(32768, 1024)
    model, x = model.half(), x.half()
    cpu, gpu = (memsave_fx.explain(model, (x,), gpu=name, skip="tile") for name in (None, "H100"))
    assert cpu.peak < 0.8 * gpu.peak
    assert "recompute_" in cpu.code and "recompute_" not in gpu.code
    assert any("estimate for the H100" in note for note in gpu.notes)


@pytest.mark.parametrize("name", ["A100", "a100", " A100 ", "NVIDIA A100-SXM4-80GB"])
def test_a_card_as_people_spell_it(name):
    assert gpu_named(name).name == "A100"


@pytest.mark.parametrize("name", ["A1000", "", 100])
def test_an_unknown_card_is_refused_with_the_known_ones(name):
    with pytest.raises(memsave_fx.MemsaveError, match=r"Unknown `gpu`.*H100"):
        memsave_fx.explain(nn.ReLU(), (torch.ones(1),), gpu=name)


def test_float32_products_are_priced_with_tf32_only_if_it_is_on():
    usual = gpu_named("A100")
    torch.set_float32_matmul_precision("high")
    try:
        assert gpu_named("A100").flops == usual.convolution_flops == 8 * usual.flops
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_two_sizes_of_a_card_have_their_own_bandwidths():
    small, large = map(gpu_named, ("A100", "NVIDIA A100-SXM4-80GB"))
    assert large.bandwidth / small.bandwidth == pytest.approx(2039 / 1555)


def test_on_an_absent_gpu_dropout_keeps_bytes_and_attention_no_scores():
    def kept(p, attends):
        attention = lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=p)
        body = attention if attends else lambda x: F.dropout(x, p)
        model = Net(lambda _, x: body(x.sin()).sum())
        return memsave_fx.explain(model, (x,), gpu="A100").curves[0].kept

    x = torch.empty(4, 8, 1024, 64, device="meta", requires_grad=True)
    assert kept(0.1, attends=True) == kept(0.0, attends=True)
    assert kept(0.1, attends=False) - kept(0.0, attends=False) == x.numel()
    query = torch.ones(1, 1, 64, 8)
    assert F.scaled_dot_product_attention(query, query, query, dropout_p=0.5).std() > 0
