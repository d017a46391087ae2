"""What was done to a model, as data and as a table."""

from memsave_fx.report.data import KeptStorage, Report

__all__ = ["KeptStorage", "Report"]
