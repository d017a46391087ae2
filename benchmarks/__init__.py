"""Run these from the root of the repository, as in `python -m benchmarks.compare`."""
