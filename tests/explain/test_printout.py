"""The printed graph reads like the model's own code."""

import re

import pytest
import torch
import transformers
from torch import fx, nn

import memsave_fx
from memsave_fx.explain.fit import Fit, Totals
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


def test_a_report_that_stopped_gives_no_shares():
    model = Net(lambda m, x: m.a(x) if x.sum() > 0 else x, a=nn.Linear(8, 8))
    report = memsave_fx.explain(model, (torch.randn(4, 8),))
    assert report.stopped and "%" not in str(report)


@pytest.mark.parametrize(("spare", "words"), [(3, "3.0 MiB less than"), (-3, "3.0 MiB more than")])
def test_a_verdict_tells_a_near_size_from_the_limit(spare, words):
    ours, theirs = Totals(2**31 - spare * 2**20, 0, 0, 0, 0), Totals(2**32, 0, 0, 0, 0)
    assert words in str(Fit(2**31, "2.0 GiB", False, 1, theirs, ours, 0, (), {}, (), {}))


@pytest.mark.slow
def test_a_model_on_the_meta_device_is_captured_and_its_plot_names_its_layers():
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    with torch.device("meta"):
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=8, **sizes)
        model, tokens = transformers.LlamaForCausalLM(config), torch.zeros(2, 32, dtype=torch.long)
    report = memsave_fx.explain(model, (), {"input_ids": tokens, "labels": tokens}, memory="8GiB")
    assert report.fit.fits and "runs as in eager" not in str(report)
    assert "first 2 of its 8" in report.plot().axes[0].get_title()
