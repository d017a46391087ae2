"""Walking a graph leaves it as easy to free as it was."""

import subprocess
import sys

DEEP = """
import torch
from memsave_fx.trace.saves import walk

x = torch.ones(1, requires_grad=True)
for _ in range(100_000):
    x = x + x
assert sum(1 for _ in walk([x.grad_fn])) == 100_001
del x
"""


def test_a_deep_graph_does_not_overflow_the_stack():
    subprocess.run([sys.executable, "-c", DEEP], check=True)
