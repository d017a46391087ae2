"""Will it fit?"""

import json

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.cli.main import main
from memsave_fx.devices.speeds import memory_of_card
from memsave_fx.explain import depth
from tests.helpers import Net

GIB = 2**30
LLAMA = "explain hf:llama --input 1x2048 --dtype bf16"


def test_a_7b_llama_with_adapters_fits_a_4090_only_with_memsave(capsys):
    assert main([*LLAMA.split(), "--optimizer", "adamw", "--lora", "16", "--gpu", "RTX 4090"]) == 0
    verdict, *lines = capsys.readouterr().out.splitlines()
    assert verdict.startswith("Yes, with memsave")
    assert "estimate" in verdict
    assert ["weights", "12.7", "GiB", "12.7", "GiB"] in map(str.split, lines)
    assert any(line.startswith("32 x") and "layers.*.mlp" in line for line in lines)


@pytest.mark.slow
def test_training_all_of_it_does_not_and_four_bits_shrink_the_weights(capsys):
    assert main([*LLAMA.split(), "--memory", "24GB", "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert fit["fits"] is False
    assert fit["eager"]["optimizer"] == 2 * fit["eager"]["gradients"] > 25 * GIB
    assert fit["largest_batch"] == {"eager": 0, "memsave": 0}
    assert any("LoRA" in remedy for remedy in fit["remedies"])
    assert main([*LLAMA.split(), "--lora=8", "--bits=4", "--gpu=t4", "--json"]) == 0
    fit = json.loads(capsys.readouterr().out)["fit"]
    assert fit["fits"]
    assert 3.8 * GIB < fit["memsave"]["weights"] < 4.3 * GIB


def stack():
    def block():
        layers = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        return Net(lambda m, x: x + m.layers(x), layers=layers)

    with torch.device("meta"):
        blocks = nn.Sequential(*(block() for _ in range(10)))
        return Net(lambda m, x: m.blocks(x).square().mean(), blocks=blocks), torch.empty(2**16, 256)


@pytest.mark.slow
def test_the_first_layers_tell_what_all_of_them_take(monkeypatch):
    model, x = stack()
    whole = memsave_fx.explain(model, (x,), optimizer="SGD", gpu="H100")
    monkeypatch.setattr(depth, "_LEAST_WEIGHTS", 0)
    short = memsave_fx.explain(model, (x,), optimizer=torch.optim.SGD, gpu="H100")
    assert "first 2 of 10" in str(short)
    assert len(model.blocks) == 10
    assert len(short.storages) == len(whole.storages)
    assert short.eager_peak == pytest.approx(whole.eager_peak, rel=0.05)
    assert short.peak == pytest.approx(whole.peak, rel=0.15)
    assert short.fit.eager.optimizer == 0
    assert short.fit.fits


def test_the_largest_batch_fits_and_a_tenth_more_does_not(monkeypatch):
    monkeypatch.setattr(depth, "_LEAST_WEIGHTS", 0)
    model, x = stack()

    def fit(batch):
        given = torch.empty(batch, 256, device="meta")
        return memsave_fx.explain(model, (given,), gpu="T4", memory="4GiB").fit

    largest = fit(len(x)).largest_batch
    assert largest["eager"] < largest["memsave"]
    assert fit(int(0.98 * largest["memsave"])).fits
    assert not fit(int(1.1 * largest["memsave"])).fits


@pytest.mark.parametrize(
    ("names", "size"),
    [
        (["RTX 4090", "rtx4090", "4090", "NVIDIA GeForce RTX 4090", "rtx_4090 24GB"], 23.5),
        (["A100", "a-100", "A100 40GB"], 39),
        (["A100 80GB", "NVIDIA A100-SXM4-80GB", "a100-80g"], 78.4),
    ],
)
def test_cards_as_people_spell_them(names, size):
    assert {round(memory_of_card(name) / GIB, 1) for name in names} == {size}


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("--gpu Voodoo", "RTX 4090"),
        ("--optimizer adamz", "adamw"),
        ("--memory 50%", "a size"),
        ("--memory 8GB --budget 1GB", "one step"),
        ("--memory 8GB --bits 4 --freeze conv", "frozen"),
        ("--lora 0", "rank"),
    ],
)
def test_mistakes(flags, word, capsys):
    assert main(f"explain torchvision:resnet18 --input 2,3,32,32 {flags}".split()) == 2
    assert word in capsys.readouterr().err


LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
LLAMA_3B |= {"num_attention_heads": 24, "tie_word_embeddings": True}
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "flags", "way", "measured"),
    [
        (LLAMA_3B, "--input=2x4096", "eager", 60.0),
        (LLAMA_3B, "--input=2x4096", "memsave", 23.1),
        (LLAMA_8B, "--input=2x2048 --lora=8", "memsave", 16.2),
        (LLAMA_8B, "--input=2x2048 --lora=8 --frozen-bits=4", "memsave", 7.4),
    ],
)
def test_the_verdict_is_near_torchtunes_published_peaks(
    sizes, flags, way, measured, tmp_path, capsys
):
    """Its README has the peaks of tensors, in GiB, for Llama 3.2 3B and Llama 3.1 8B on a GPU.

    Its lean runs have checkpoints and a chunked loss, as the verdict's leanest plan does. Those
    of the 3B with adapters are left out: offloaded activations and adapters in bfloat16 spare them
    nearly 2 GiB of 8.5 or 4.6, and the verdict has no such setting.
    """
    config = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = f"{flags} --dtype=bf16 --gpu=A100 --memory=1GiB --json".split()
    assert main(["explain", f"hf:{tmp_path}", *command]) == 0
    shares = json.loads(capsys.readouterr().out)["fit"][way]
    tensors = sum(shares[name] for name in ("weights", "gradients", "optimizer", "activations"))
    assert tensors / GIB == pytest.approx(measured, rel=0.15)
