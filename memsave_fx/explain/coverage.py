"""What to tell a user whose model Dynamo captures in part, or not at all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from memsave_fx.compat import private

NO_GRAPH = "Dynamo captured no graph, so the backend changes nothing in this model."
BRANCH = (
    "A branch on a tensor's value breaks the graph, and a formula cannot be tiled across a break. "
    "A module that branches only on its own weights is tiled in training all the same: "
    'explain(..., capture="rewrite") shows the result. Write other branches with torch.where.'
)
RECOMPILES = (
    "Dynamo has reached its recompile limit for some of this model's code, and runs that eagerly "
    "for any new kind of call. Run with TORCH_LOGS=recompiles to see what keeps changing, or raise "
    "torch._dynamo.config.recompile_limit."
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
    if any(map(private.is_at_recompile_limit, {type(m).forward for m in modules.values()})):
        yield RECOMPILES
