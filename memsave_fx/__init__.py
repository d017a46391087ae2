"""A compiler pass that trains an unchanged PyTorch model in less memory."""

import sys

from memsave_fx import ops
from memsave_fx.errors import BudgetError, CaptureError, MemsaveError
from memsave_fx.per_sample import per_sample_grads, per_sample_stats
from memsave_fx.ways import backend
from memsave_fx.ways.attach import attach
from memsave_fx.ways.explain import explain
from memsave_fx.ways.rewrite import rewrite
from memsave_fx.ways.step import step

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

# Stored pickles and installed entry points name these modules.
_STORED_NAMES = {
    "backend": backend.__name__,
    "module": rewrite.__module__,
    "whole_step": step.__module__,
    "integrations": "memsave_fx.ways.attach",
    "integrations.lightning": "memsave_fx.ways.attach.lightning",
    "integrations.transformers": "memsave_fx.ways.attach.transformers",
}
sys.modules.update({f"{__name__}.{old}": sys.modules[new] for old, new in _STORED_NAMES.items()})
