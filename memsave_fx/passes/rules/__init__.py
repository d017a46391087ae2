"""The swap rules, a file each, and their table."""

from __future__ import annotations

from torch import fx

from memsave_fx.ir.calls import canonical
from memsave_fx.passes.rules import batch_norm, conv, dropout, fft, linear, pad, pool, relu
from memsave_fx.passes.rules.rule import Rule

RULES = (
    conv.RULE,
    linear.RULE,
    batch_norm.RULE,
    relu.RULE,
    dropout.RULE,
    pool.MAX_RULE,
    pool.AVERAGE_RULE,
    pad.RULE,
    fft.RULE,
)
_RULE_OF_OP = {op: rule for rule in RULES for op in rule.replacements}


def rule_for(node: fx.Node) -> Rule | None:
    call = canonical(node)
    return _RULE_OF_OP.get(call.op) if call else None
