"""A convolution needs its input only for the weight's gradient, and the reverse."""

from memsave_fx.passes.rules.rule import Rule, in_each_dimension

RULE = Rule(
    name="conv",
    replacements=in_each_dimension("conv", "conv_transpose"),
    action="dropped",
    keeps="only what its gradients read",
    looks_useful=lambda call, is_frozen: is_frozen(call.arguments["weight"]),
    casts=True,
)
