"""A piecewise linear activation needs to know only on which piece each element lay."""

from memsave_fx import ops
from memsave_fx.ir.calls import Call, canonical
from memsave_fx.passes.rules.rule import IsFrozen, Rule


def _has_no_other_holder(call: Call, is_frozen: IsFrozen) -> bool:
    if call.op != "relu":
        return True  # the others keep their input, which is rarely anyone else's
    for user in call.node.users:
        next_call = canonical(user)
        if user.op == "output" or (next_call and not is_frozen(next_call.arguments.get("weight"))):
            return False
    return True


RULE = Rule(
    name="relu",
    replacements={
        "relu": ops.relu_bitmask,
        "relu6": ops.relu6_bitmask,
        "leaky_relu": ops.leaky_relu_bitmask,
        "hardtanh": ops.hardtanh_bitmask,
        "clamp": ops.clamp_bitmask,
    },
    action="compressed",
    keeps="one bit per element",
    looks_useful=_has_no_other_holder,
)
