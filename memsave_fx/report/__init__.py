"""What was done to a model, as data and as a table."""

from memsave_fx.report.data import KeptStorage, Report, make_report

__all__ = ["KeptStorage", "Report", "make_report"]
