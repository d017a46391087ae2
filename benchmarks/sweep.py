"""Many architectures, with random weights, each with no budget and with budget="min".

For each it prints a row of a Markdown table: eager's peak in MiB, and the gradients' share of it;
then, for each budget, the peak as a share of eager's, the error of the predicted peak, and the
largest relative difference of the loss, a gradient or a buffer.

    python -m benchmarks.sweep [NAME ...]
"""

from __future__ import annotations

import argparse
import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import memsave_fx
from memsave_fx.meter import peak_bytes

Case = tuple[nn.Module, tuple[Any, ...], dict[str, Any]]


def images(batch: int = 8, size: int = 128) -> Tensor:
    return torch.randn(batch, 3, size, size)


def torchvision_case(name: str, batch: int = 8, size: int = 128, **options: Any) -> Case:
    import torchvision

    return torchvision.models.get_model(name, **options), (images(batch, size),), {}


def detector(name: str, **options: Any) -> Case:
    model, (batch,), _ = torchvision_case(name, 2, 160, weights_backbone=None, **options)
    target = {"boxes": torch.tensor([[10.0, 20, 90, 120]]), "labels": torch.tensor([1])}
    return model, (list(batch), [target] * 2), {}


def timm_case(name: str, batch: int = 8, size: int = 128, **options: Any) -> Case:
    import timm

    return timm.create_model(name, num_classes=10, **options), (images(batch, size),), {}


def transformers_case(name: str, inputs: Callable[[], dict[str, Any]], **sizes: Any) -> Case:
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(use_cache=False, **sizes)), (), inputs()


def text() -> dict[str, Any]:
    tokens = torch.randint(3, 2000, (8, 128))
    return {"input_ids": tokens, "labels": tokens.clone()}


def pixels() -> dict[str, Any]:
    return {"pixel_values": images(), "labels": torch.zeros(8, dtype=torch.long)}


def sound(name: str, *shape: int) -> dict[str, Any]:
    return {name: torch.randn(4, *shape), "labels": torch.randint(3, 30, (4, 16))}


BODY = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
BLOCKS = {**BODY, "intermediate_size": 512}
TEXT = {**BLOCKS, "vocab_size": 2000, "pad_token_id": 0}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 32}
BOTH_SIDES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 512}.items()
} | {"d_model": 128, "vocab_size": 2000, "pad_token_id": 0, "decoder_start_token_id": 1}
NO_BACKBONE = {"batch": 2, "weights_backbone": None}
hf = partial(partial, transformers_case)

CASES: dict[str, Callable[[], Case]] = {
    **{
        name: partial(torchvision_case, name)
        for name in (
            *("resnet34", "resnext50_32x4d", "densenet121", "mobilenet_v2", "mobilenet_v3_small"),
            *("mnasnet0_5", "shufflenet_v2_x1_0", "squeezenet1_1", "regnet_y_400mf"),
            *("efficientnet_b0", "convnext_tiny", "swin_t"),
        )
    },
    "googlenet": partial(torchvision_case, "googlenet", init_weights=False),
    "fcn_resnet50": partial(torchvision_case, "fcn_resnet50", **NO_BACKBONE),
    "lraspp": partial(torchvision_case, "lraspp_mobilenet_v3_large", size=224, **NO_BACKBONE),
    "ssdlite": partial(detector, "ssdlite320_mobilenet_v3_large"),
    "faster_rcnn": partial(detector, "fasterrcnn_mobilenet_v3_large_320_fpn"),
    **{
        name: partial(timm_case, name)
        for name in (
            *("ghostnet_050", "poolformer_s12", "mobilevit_xxs", "repvgg_a0", "dla34"),
            *("seresnet18", "resnest14d", "pvt_v2_b0", "edgenext_xx_small", "nf_resnet26"),
        )
    },
    "deit_tiny": partial(timm_case, "deit_tiny_patch16_224", size=224, depth=6),
    "resmlp_12": partial(timm_case, "resmlp_12_224", batch=4, size=224),
    "bert": hf("BertForMaskedLM", text, **TEXT),
    "deberta_v2": hf("DebertaV2ForMaskedLM", text, **TEXT),
    "gpt2": hf("GPT2LMHeadModel", text, **BODY, vocab_size=2000),
    "gpt_neox": hf("GPTNeoXForCausalLM", text, **TEXT),
    "llama": hf("LlamaForCausalLM", text, **DECODER),
    "qwen3": hf("Qwen3ForCausalLM", text, **DECODER),
    "gemma2": hf("Gemma2ForCausalLM", text, **DECODER),
    "t5": hf(
        "T5ForConditionalGeneration",
        text,
        d_model=128,
        d_kv=16,
        d_ff=512,
        num_layers=2,
        vocab_size=2000,
        decoder_start_token_id=0,
    ),
    "bart": hf("BartForConditionalGeneration", text, **BOTH_SIDES),
    "vit": hf("ViTForImageClassification", pixels, **BLOCKS, image_size=128, patch_size=8),
    "segformer": hf("SegformerForImageClassification", pixels),
    "wav2vec2": hf(
        "Wav2Vec2ForCTC",
        partial(sound, "input_values", 16000),
        **BLOCKS,
        conv_dim=[64] * 7,
        layerdrop=0.0,
        mask_time_prob=0.0,
    ),
    "whisper": hf(
        "WhisperForConditionalGeneration",
        partial(sound, "input_features", 80, 400),
        **BOTH_SIDES,
        max_source_positions=200,
    ),
}


def loss_of(output: Any) -> Tensor:
    if getattr(output, "loss", None) is not None:
        return output.loss
    return sum(t.square().mean() for t in tree_leaves(output) if t is not None and t.requires_grad)


def measure(run: nn.Module, case: Case, state: dict[str, Tensor]) -> tuple[int, list[Tensor]]:
    """The peak and the results of a second step from `state`."""
    model, args, kwargs = case
    losses = []

    def step() -> None:
        losses.append(loss_of(run(*args, **kwargs)))
        losses[-1].backward()

    for is_measured in (False, True):
        model.load_state_dict(state)
        model.zero_grad()
        torch.manual_seed(1)
        peak = peak_bytes(step) if is_measured else step()
    grads = [p.grad for p in model.parameters() if p.grad is not None]
    return peak, [t.detach().double().clone() for t in (losses[-1], *grads, *model.buffers())]


def difference(found: list[Tensor], expected: list[Tensor]) -> float:
    floor = 1e-3 * max(tensor.norm() for tensor in expected)
    pairs = zip(found, expected, strict=True)
    return torch.stack([(a - b).norm() / (b.norm() + floor) for a, b in pairs]).max().item()


def row(name: str) -> list[str]:
    torch.manual_seed(0)
    model, args, kwargs = case = CASES[name]()
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # through which no gradient would flow
            nn.init.normal_(weight, std=0.02)
    state = copy.deepcopy(model.train().state_dict())
    most, expected = measure(model, case, state)
    gradients = sum(p.nbytes for p in model.parameters() if p.grad is not None)
    cells = [name, f"{most / 2**20:.0f}", f"{gradients / most:.2f}"]
    for budget in (None, "min"):
        torch.compiler.reset()
        lean = torch.compile(model, backend="memsave", options={"budget": budget})
        peak, found = measure(lean, case, state)
        report = memsave_fx.explain(model, args, kwargs, loss_fn=loss_of, budget=budget)
        predicted = "stops" if report.stopped else f"{report.peak / peak - 1:+.0%}"
        cells += [f"{peak / most:.2f}", predicted, f"{difference(found, expected):.0e}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(CASES)}")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore", FutureWarning)
    for name in names:
        try:
            print("|", " | ".join(row(name)), "|", flush=True)
        except Exception as error:
            print(f"| {name} | failed: {type(error).__name__}: {str(error)[:300]!r} |", flush=True)


if __name__ == "__main__":
    main()
