"""The line that a terminal gets after the first steps."""

import io
import re
import sys

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.runtime.summary import Summary
from tests.helpers import Net
from tests.steps import eagerly, mlp, outcome


class Terminal(io.StringIO):
    def isatty(self):
        return True


def told(monkeypatch, stream, is_broken=False, **options):
    def body(model, x):
        h = model.first(x)
        if is_broken:
            torch._dynamo.graph_break()
        return model.second(h).mean()

    model = Net(body, first=mlp(4, 64, nn.GELU), second=mlp(4, 64, nn.GELU))
    x, train = torch.randn(4096, 64), memsave_fx.step(model, **options)
    monkeypatch.setattr(Summary, "_most_told", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    peaks = [outcome(model, lambda: train(x))[0] for _ in range(6)]
    lines = [line for line in stream.getvalue().splitlines() if "a step takes" in line]
    return lines, peaks[-1], outcome(model, eagerly(model, lambda model: model(x)))[0]


@pytest.mark.parametrize(
    ("is_broken", "budget"), [(False, None), (True, None), (False, "50%"), (True, "50%")]
)
def test_it_gives_both_peaks_and_what_is_left(monkeypatch, is_broken, budget):
    (line,), *peaks = told(monkeypatch, Terminal(), is_broken, budget=budget)
    said = [float(size) * 2**20 for size in re.findall(r"about ([\d.]+) MiB", line)]
    assert said == pytest.approx(peaks, rel=0.15)
    assert re.search(r"left is 1.0 MiB, from .* at .*test_summary.py:\d+: \w", line)


def test_it_can_be_turned_off_and_goes_only_to_a_terminal(monkeypatch):
    assert not told(monkeypatch, io.StringIO())[0]
    monkeypatch.setenv("MEMSAVE_QUIET", "1")
    assert not told(monkeypatch, Terminal())[0]
