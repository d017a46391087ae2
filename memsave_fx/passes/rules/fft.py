"""The FFT of a real tensor keeps its input, though it reads only its shape."""

from memsave_fx import ops
from memsave_fx.passes.rules.rule import Rule

RULE = Rule(
    name="fft",
    replacements={"rfft": ops.rfft, "rfft2": ops.rfft2, "rfftn": ops.rfftn},
    action="dropped",
    keeps="only shapes",
    looks_useful=lambda *_: True,
)
