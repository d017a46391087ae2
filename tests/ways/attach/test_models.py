"""The models that people fine-tune: experts, and adapters on quantised weights."""

import bitsandbytes
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.models import adapted, language_model


def compare(model, tokens, share, tolerance=1e-4, autocast=False):
    def loss(tokens):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return model(input_ids=tokens, labels=tokens).loss

    def measure(work):
        model.zero_grad()
        peak = peak_bytes(work)
        return peak, torch.cat([w.grad.flatten() for w in model.parameters() if w.requires_grad])

    most = measure(lambda: loss(tokens[0]).backward())[0]
    train = memsave_fx.step(loss, budget=int(share * most))
    train(tokens[0])
    for each in tokens:
        _, expected = measure(lambda t=each: loss(t).backward())
        peak, found = measure(lambda t=each: train(t))
        assert (found - expected).norm() <= tolerance * expected.norm()
        assert peak <= share * most


@pytest.mark.parametrize("experts", ["grouped_mm", pytest.param("eager", marks=pytest.mark.slow)])
def test_a_budget_holds_however_the_tokens_are_routed(experts, graphs, remade):
    sizes = {"num_local_experts": 4, "intermediate_size": 256, "num_hidden_layers": 4}
    model = language_model("Mixtral", words=64, **sizes)
    model.set_experts_implementation(experts)
    spread, alike = torch.randint(3, 64, (4, 128)), torch.full((4, 128), 5)
    compare(model, [spread, alike], 0.45)
    assert "recompute" in graphs[-1].code or remade


def nf4(model):
    for parent in list(model.model.modules()):
        for name, layer in parent.named_children():
            if type(layer) is torch.nn.Linear:
                sizes = layer.in_features, layer.out_features
                small = bitsandbytes.nn.Linear4bit(*sizes, bias=False, quant_type="nf4")
                small.load_state_dict(layer.state_dict())
                setattr(parent, name, small.to("cpu"))
    model.is_loaded_in_4bit = True


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["nf4", "int8", "autocast"])
def test_lora(weights, graphs):
    model = language_model(hidden_size=64, intermediate_size=128)
    if weights == "nf4":
        nf4(model)
    model = adapted(model)
    if weights == "int8":
        is_base = lambda m, name: (
            type(m) is torch.nn.Linear and "layers" in name and "lora" not in name
        )
        quantize_(model, Int8WeightOnlyConfig(), is_base)
    is_mixed = weights == "autocast"
    compare(model, [torch.randint(6000, (4, 128))], 0.3, 3e-2 if is_mixed else 1e-4, is_mixed)
    assert any("tiled" in graph.code for graph in graphs)
