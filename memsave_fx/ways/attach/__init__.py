"""`attach`: a `step` in the place of the method in which a trainer computes its loss."""

from memsave_fx.ways.attach.api import attach

__all__ = ["attach"]
