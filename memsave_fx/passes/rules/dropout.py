"""Dropout's mask is one bit of information, which torch keeps as a byte or a float."""

from memsave_fx import ops
from memsave_fx.passes.rules.rule import Rule

RULE = Rule(
    name="dropout",
    replacements={"dropout": ops.dropout_bitmask},
    action="compressed",
    keeps="one bit per element",
    looks_useful=lambda call, _: bool(
        call.arguments.get("training", True) and call.arguments.get("p", 0.5)
    ),
)
