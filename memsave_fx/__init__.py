"""A compiler pass that trains an unchanged PyTorch model in less memory."""

from memsave_fx import ops
from memsave_fx.api import explain, rewrite
from memsave_fx.errors import BudgetError, CaptureError, MemsaveError
from memsave_fx.integrations import attach
from memsave_fx.per_sample import per_sample_grads, per_sample_stats
from memsave_fx.whole_step import step

__all__ = [
    "BudgetError",
    "CaptureError",
    "MemsaveError",
    "attach",
    "explain",
    "ops",
    "per_sample_grads",
    "per_sample_stats",
    "rewrite",
    "step",
]
