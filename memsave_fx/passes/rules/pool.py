"""Pooling needs no input: at most it needs to know which element of each window won."""

from memsave_fx.passes.rules.rule import Rule, in_each_dimension

MAX_RULE = Rule(
    name="pool",
    replacements=in_each_dimension("max_pool"),
    action="compressed",
    keeps="the winner's place in each window",
    looks_useful=lambda call, _: not call.arguments.get("return_indices"),
)

AVERAGE_RULE = Rule(
    name="pool",
    replacements=in_each_dimension("avg_pool", "adaptive_avg_pool"),
    action="dropped",
    keeps="only shapes",
    looks_useful=lambda call, _: call.arguments.get("output_size") not in (1, (1, 1), (1, 1, 1)),
)
