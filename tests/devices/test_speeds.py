import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.devices import kernels
from memsave_fx.devices.speeds import gpu_named, memory_of_card
from memsave_fx.ways.attach.transformers import _words_in_block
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


def explain_head(tokens, is_trained, **options):
    with torch.device("meta"):
        head = nn.Linear(4096, 128256, bias=False, dtype=torch.bfloat16).requires_grad_(is_trained)
        x = torch.randn(tokens, 4096, dtype=torch.bfloat16, requires_grad=True)
        y = torch.zeros(tokens, dtype=torch.long)
    loss = lambda x, y: F.cross_entropy(head(x).float(), y)
    return memsave_fx.explain(loss, (x, y), capture="step", gpu="A100 80GB", **options)


def extra_time(report):
    return report.curves[1].times[-1] / report.curves[0].times[-1] - 1


@pytest.mark.parametrize(("tokens", "most"), [(2048, 0.55), (16384, 0.2)])
def test_a_trained_head_in_half_precision_is_tiled(tokens, most):
    report = explain_head(tokens, is_trained=True)
    assert report.peak < most * report.eager_peak
    assert extra_time(report) < 0.15


def test_the_smallest_tiles_on_a_gpu_take_few_launches(planned):
    report = explain_head(4096, is_trained=False, budget="min")
    assert report.peak < 0.05 * report.eager_peak
    assert planned[-1].plans[0].kernels < 2000
    assert extra_time(report) < 0.15


def test_the_default_on_a_gpu_spends_about_a_tenth_more_time_and_a_budget_may_spend_more():
    with torch.device("meta"):
        block = lambda: (nn.Conv2d(64, 64, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU())
        layers = nn.Sequential(*(layer for _ in range(12) for layer in block()))
        model, x = Net(lambda m, x: m.layers(x).sum(), layers=layers), torch.randn(256, 64, 56, 56)
    default = memsave_fx.explain(model, (x,), gpu="A100")
    tight = memsave_fx.explain(model, (x,), gpu="A100", budget=0.6)
    assert tight.peak < default.peak < 0.9 * default.eager_peak
    assert extra_time(default) < 0.12 < extra_time(tight)


def test_a_mask_is_weighed_by_the_kernels_that_pack_it(monkeypatch):
    def body(m, x):
        for _ in range(8):
            x = (x.relu() + 1).sin().cos()
        return x.sum()

    def explain():
        return memsave_fx.explain(Net(body), (x,), gpu="A100", only="relu")

    x = torch.empty(2**26, device="meta", requires_grad=True)
    assert explain().code.count("relu_bitmask") == 8
    monkeypatch.setattr(kernels, "are_for", lambda _: False)
    assert (report := explain()).code.count("relu_bitmask") < 4
    assert extra_time(report) < 0.12


def test_with_triton_trls_blocks_keep_their_size(monkeypatch):
    hidden = torch.empty(16384, 4096, device="meta")
    assert _words_in_block(hidden, 32768) < 4096
    monkeypatch.setattr(kernels, "are_for", lambda _: True)
    assert _words_in_block(hidden, 32768) == 32768


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's autocast is then a real one")
def test_on_an_absent_gpu_its_autocast_counts():
    def peak(device, is_on=True):
        def loss(x):
            with torch.autocast(device, torch.bfloat16, is_on):
                return model(x).sum()

        return memsave_fx.explain(loss, (x,), capture="step", gpu="A100").eager_peak

    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU())))
    x = torch.randn(4096, 64)
    assert peak("cuda") == peak("cpu") < 0.7 * peak("cpu", is_on=False)


@pytest.mark.parametrize(
    ("name", "size"),
    [("A100 80", 80), ("a100-80", 80), ("A100 1g.5gb", 5), ("A 100", 40), ("RTX 4090 Laptop", 16)],
)
def test_the_size_of_a_card_as_people_spell_it(name, size):
    assert memory_of_card(name) == pytest.approx(size * 2**30, rel=0.03)


def test_a_limit_above_the_card_is_refused():
    with pytest.raises(memsave_fx.MemsaveError, match=r"the T4 has 14\.7 GiB"):
        memsave_fx.explain(nn.Linear(4, 4), (torch.ones(4),), gpu="T4", memory="80GiB")
