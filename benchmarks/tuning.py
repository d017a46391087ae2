"""The steps of fine-tuning a language model."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import heads
from benchmarks.workloads import Workload, own_loss

Run = Callable[..., Any]


def causal(family: str = "Llama", **more: Any) -> tuple[Any, tuple[type, ...]]:
    import transformers as hf

    config = getattr(hf, f"{family}Config")(
        hidden_size=256, intermediate_size=704, num_hidden_layers=4, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=16000, use_cache=False, **more,
    )  # fmt: skip
    model = hf.AutoModelForCausalLM.from_config(config)
    return model.train(), (type(model.model.layers[0]),)


def lora(model: nn.Module) -> Any:
    import peft

    adapter = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, adapter)


def batch() -> Tensor:
    return torch.randint(16000, (4, 384))


def checkpointed() -> Workload:
    """Nearly every recipe switches this on, so here eager is already checkpointed."""
    model, _ = causal()
    model.gradient_checkpointing_enable()
    return own_loss(lora(model), (), batch())


def experts() -> Workload:
    return own_loss(*causal("Mixtral", num_local_experts=4, num_experts_per_tok=2), batch())


def preference() -> Workload:
    """DPO: the reference is the same model with its adapter off."""
    base, blocks = causal()
    model, pair = lora(base), torch.randint(16000, (2, 2, 384))

    def score(run: Run, tokens: Tensor) -> Tensor:
        logits = run(input_ids=tokens).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None]).sum((1, 2))

    def loss(run: Run) -> Tensor:
        with torch.no_grad(), model.disable_adapter():
            reference = score(run, pair[0]) - score(run, pair[1])
        return -F.logsigmoid(0.01 * (score(run, pair[0]) - score(run, pair[1]) - reference)).mean()

    return Workload(model, (), loss, blocks, {"liger": partial(heads.liger_preference, pair, 0.01)})


def distill() -> Workload:
    (student, blocks), teacher = causal(), causal()[0].eval().requires_grad_(False)
    tokens = batch()

    def loss(run: Run) -> Tensor:
        with torch.no_grad():
            target = (teacher(input_ids=tokens).logits / 2).softmax(-1)
        found = (run(input_ids=tokens).logits / 2).log_softmax(-1)
        return F.kl_div(found, target, reduction="batchmean")

    fused = {"liger": partial(heads.liger_distill, tokens, teacher, 2)}
    return Workload(student, (), loss, blocks, fused)


def long_context(lengths: tuple[int, ...] = (8192,)) -> Workload:
    """Eager has Transformers' checkpointing on. One hidden state is 8 MiB."""
    import transformers as hf

    config = hf.LlamaConfig(
        hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=4,
        num_key_value_heads=2, vocab_size=4000, max_position_embeddings=8192, use_cache=False,
    )  # fmt: skip
    model = hf.LlamaForCausalLM(config).train()
    model.gradient_checkpointing_enable()
    tokens = torch.randint(4000, (len(lengths), lengths[0]))
    mask = torch.arange(lengths[0]) < torch.tensor(lengths)[:, None]
    batch = {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return Workload(lora(model), (), lambda run: run(input_ids=tokens, **batch).loss)


LONG = {"long": long_context, "long-padded": partial(long_context, (4096, 3000))}
TUNING = {make.__name__: make for make in (checkpointed, experts, preference, distill)}
