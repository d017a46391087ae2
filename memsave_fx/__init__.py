"""A compiler pass that trains an unchanged PyTorch model in less memory."""

from memsave_fx import ops
from memsave_fx.api import explain, rewrite
from memsave_fx.errors import CaptureError, MemsaveError

__all__ = ["CaptureError", "MemsaveError", "explain", "ops", "rewrite"]
