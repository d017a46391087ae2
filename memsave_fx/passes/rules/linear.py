"""Under autocast, a frozen linear layer can cast its weight again in place of keeping the copy."""

from memsave_fx import ops
from memsave_fx.compat import modes
from memsave_fx.passes.rules.rule import Rule

RULE = Rule(
    name="linear",
    replacements={"linear": ops.linear},
    action="dropped",
    keeps="the weight itself",
    looks_useful=lambda call, is_frozen: (
        modes.is_any_autocast() and is_frozen(call.arguments["weight"])
    ),
    casts=True,
)
