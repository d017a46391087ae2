"""The planner. It works on plain data and imports no torch."""
