"""With fixed statistics and a frozen weight, batch norm only scales the gradient."""

from memsave_fx import ops
from memsave_fx.passes.rules.rule import Rule

RULE = Rule(
    name="batch_norm",
    replacements={"batch_norm": ops.batch_norm},
    action="dropped",
    keeps="no activation",
    looks_useful=lambda call, is_frozen: (
        not call.arguments.get("training") and is_frozen(call.arguments.get("weight"))
    ),
)
