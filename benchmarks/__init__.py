"""Run these from the root of the repository, as in `python -m benchmarks.compare`."""

import os

os.environ.setdefault("MEMSAVE_CACHE_DIR", "")  # or a first step would find its plan on disk
