"""Choosing which parameters are trained: `--freeze`, `--train` and `--lora`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from torch import Tensor, nn

from memsave_fx.errors import OptionError
from memsave_fx.options import Options

# By the names of a module's classes, as each library has its own norms.
KINDS = {
    "all": r"",
    "conv": r"^_ConvNd$",
    "linear": r"^(Linear|Conv1D|MultiheadAttention)$",  # Transformers' Conv1D is a linear layer
    "norm": r"Norm(\dd)?$",
    "embedding": r"^Embedding",
}


def set_trained(model: nn.Module, freeze: Sequence[str], train: Sequence[str]) -> None:
    for words, is_trained in ((freeze, False), (train, True)):
        for word in words:
            for parameter in _parameters(model, word):
                parameter.requires_grad_(is_trained)


def _parameters(model: nn.Module, word: str) -> list[nn.Parameter]:
    if word in KINDS:
        found = [
            parameter
            for module in model.modules()
            if any(re.search(KINDS[word], kind.__name__) for kind in type(module).__mro__)
            for parameter in module.parameters(recurse=False)
        ]
    else:
        matches = Options(exclude=(word,)).excludes
        found = [p for path, p in model.named_parameters(remove_duplicate=False) if matches(path)]
    if not found and word != "all":
        children = ", ".join(list(dict(model.named_children()))[:6])
        raise OptionError(
            f"{word!r} matches no parameter of this model. Give a kind ({', '.join(KINDS)}), or a "
            f"path or a glob from `named_parameters()`, such as: {children or '*bias'}."
        )
    return found


class Adapted(nn.Module):
    """An adapter in float32 like PEFT's, without the seconds that importing that takes."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        device, self.base = base.weight.device, base
        self.lora_a = nn.Linear(base.in_features, rank, bias=False, device=device)
        self.lora_b = nn.Linear(rank, base.out_features, bias=False, device=device)

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        return (result + self.lora_b(self.lora_a(x.float())) * 2).to(result.dtype)


def add_adapters(model: nn.Module, rank: int) -> None:
    """Freezes the model, and trains an adapter on every linear layer but the head."""
    head = getattr(model.requires_grad_(False), "get_output_embeddings", lambda: None)()
    places = [
        (parent, name, layer)
        for parent in model.modules()
        for name, layer in parent.named_children()
        # Torch's attention reads the weight of its output layer, and never calls that.
        if type(layer) is nn.Linear and layer is not head
    ]
    if not places:
        raise OptionError("--lora adapts linear layers, and this model has none.")
    for parent, name, layer in places:
        setattr(parent, name, Adapted(layer, rank))
