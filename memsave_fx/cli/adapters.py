"""`--lora`: adapters like PEFT's, without the seconds that importing it takes."""

from __future__ import annotations

from torch import Tensor, nn

from memsave_fx.errors import OptionError


class Adapted(nn.Module):
    """As in PEFT, the adapter computes in float32."""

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
