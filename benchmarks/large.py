"""Training steps at sizes that suit a large GPU. On a CPU they shrink, to try the code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload, classifier, nngp, own_loss, vision

Run = Callable[..., Any]


def size(on_gpu: int, on_cpu: int) -> int:
    return on_gpu if torch.get_default_device().type == "cuda" else on_cpu


def mixed(load: Workload) -> Workload:
    """The same step under bfloat16 autocast."""
    return replace(load, loss=torch.autocast(load.device.type, torch.bfloat16)(load.loss))


def vit_base() -> Workload:
    from torchvision.models.vision_transformer import EncoderBlock, VisionTransformer

    width, side = size(768, 48), size(224, 32)
    model = VisionTransformer(side, 16, size(12, 2), 12, hidden_dim=width, mlp_dim=4 * width)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros by default: no gradient would flow
    return mixed(classifier(model, torch.randn(size(256, 2), 3, side, side), (EncoderBlock,)))


def on_tokens(model: Any, blocks: tuple[type, ...], *shape: int) -> Workload:
    return own_loss(model.train(), blocks, torch.randint(model.config.vocab_size, shape))


def gpt2() -> Workload:
    import transformers as hf

    sizes = {"n_layer": size(12, 2), "n_embd": size(768, 48), "vocab_size": size(50257, 500)}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, use_cache=False))
    return mixed(on_tokens(model, (type(model.transformer.h[0]),), size(16, 2), size(1024, 32)))


def llama(is_adapted: bool) -> tuple[nn.Module, tuple[type, ...]]:
    """With the sizes of Llama 3.2 1B, in bfloat16."""
    import transformers as hf

    width = size(2048, 64)
    config = hf.LlamaConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=size(16, 2),
        num_attention_heads=32, num_key_value_heads=8, vocab_size=size(128256, 500),
        max_position_embeddings=4096, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    blocks = (type(model.model.layers[0]),)
    if is_adapted:
        import peft

        adapter = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapter)
        for name, weight in model.named_parameters():
            if "lora_B" in name:  # zeros by default: half of the gradients would be too
                nn.init.normal_(weight, std=0.01)
    return model.train(), blocks


def preference() -> Workload:
    """Direct preference optimization on one pair, against the model without its adapter."""
    model, blocks = llama(is_adapted=True)
    pair = torch.randint(model.config.vocab_size, (2, size(2048, 32)))

    def margin(run: Run) -> Tensor:
        odds = run(input_ids=pair).logits[:, :-1].float().log_softmax(-1)
        chosen, rejected = odds.gather(-1, pair[:, 1:, None]).mean((1, 2))
        return chosen - rejected

    def loss(run: Run) -> Tensor:
        with torch.no_grad(), model.disable_adapter():
            reference = margin(run)
        return -F.logsigmoid(0.1 * (margin(run) - reference))

    return Workload(model, (pair,), loss, blocks)


LARGE: dict[str, Callable[[], Workload]] = {
    "resnet101-256": lambda: vision("resnet101", size(256, 2), "all", size(224, 64)),
    "llama-1b": lambda: on_tokens(*llama(is_adapted=False), 1, size(4096, 32)),
    "llama-1b-lora": lambda: on_tokens(*llama(is_adapted=True), 1, size(4096, 32)),
    "llama-1b-preference": preference,
    "vit-base-256": vit_base,
    "gpt2-16k": gpt2,
    "efficientnet-256": lambda: vision("efficientnet_b0", size(256, 2), "all", size(224, 64)),
    "nngp-300": lambda: nngp(size(300, 10)),
}
