"""What to tell a user whose model Dynamo captures in part, or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

NO_GRAPH = "Dynamo captured no graph, so with no budget only the cheapest savings reach this model."
BRANCH = (
    "A branch on a tensor's value breaks the graph, and a formula cannot be tiled across a break. "
    "A module that branches only on its own weights is tiled in training all the same: "
    'explain(..., capture="rewrite") shows the result. Write other branches with torch.where.'
)


def known_gaps(model: Any, is_step: bool) -> Iterator[str]:
    modules = dict(model.named_modules()) if isinstance(model, nn.Module) else {}
    recurrent = [path for path, module in modules.items() if isinstance(module, nn.RNNBase)]
    if recurrent and not is_step:
        yield (
            f"Dynamo does not capture the {type(modules[recurrent[0]]).__name__} in "
            f"`{recurrent[0] or 'the model'}`, so it keeps what it does in eager. With "
            "memsave_fx.step or memsave_fx.rewrite it stays in the graph, and a budget covers it."
        )
