"""Reflecting and replicating pads keep their input, though they read only its shape."""

from memsave_fx import ops
from memsave_fx.passes.rules.rule import Rule

RULE = Rule(
    name="pad",
    replacements={"pad": ops.pad},
    action="dropped",
    keeps="only shapes",
    looks_useful=lambda call, _: call.arguments.get("mode") in ("reflect", "replicate"),
)
