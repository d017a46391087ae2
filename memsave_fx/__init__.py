"""A compiler pass that trains an unchanged PyTorch model in less memory."""

from memsave_fx import ops
from memsave_fx.api import explain, rewrite
from memsave_fx.errors import BudgetError, CaptureError, MemsaveError

__all__ = ["BudgetError", "CaptureError", "MemsaveError", "explain", "ops", "rewrite"]
