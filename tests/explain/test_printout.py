"""The printed graph reads like the model's own code."""

import re

import pytest
import torch
from torch import fx, nn

import memsave_fx
from tests.helpers import Net, assert_same, frozen


def model():
    block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
    head = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), frozen(nn.Conv2d(8, 8, 1)))
    return Net(lambda m, x: m.head(m.block(x)).sum(), block=block, head=head)


@pytest.mark.parametrize("capture", ["backend", "rewrite"])
def test_it_has_the_users_names_and_says_what_each_change_saves(capture):
    x = torch.randn(16, 8, 32, 32)
    code = memsave_fx.explain(model(), (x,), capture=capture, budget="min", skip="tile").code
    assert "block_0_weight" in code
    assert not re.search(r"l_self|_modules_|_parameters_|;", code)
    changed = [line for line in code.splitlines() if re.search("ops|recompute_|release_", line)]
    assert len(changed) > 3
    assert all("  # " in line for line in changed)
    assert re.search(r"# keeps one bit per element, which saves \d", code)
    assert re.search(r"# .*lets go of \d", code)


def test_the_code_of_a_rewritten_module_runs():
    net, x = model(), torch.randn(16, 8, 32, 32)
    lean = memsave_fx.rewrite(net, (x,), budget="min", skip="tile")
    names = dict(fx.Graph.python_code(lean.graph, "self").globals)
    exec(lean.code, names)
    weight = net.block[0].weight
    found = torch.autograd.grad(names["forward"](lean, x), weight)
    assert "recompute_" in lean.code
    assert_same(found, torch.autograd.grad(net(x), weight))
