"""What the manual shows works."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.cli.arguments import parse
from memsave_fx.cli.models import find_factory
from tests.helpers import Net

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


# What the snippets that compile nothing must give, by the name of their result.
RESULTS = {
    "train": lambda names: names["train"].report.peak > 0,
    "loss": lambda names: "optimizer" in names or names["model"].layers[0].weight.grad.any(),
    "optimizer": lambda names: len(names["optimizer"].state) == 24,
    "y": lambda names: torch.equal(names["y"], names["x"].relu()),
    "report": lambda names: 0 < names["report"].peak <= names["report"].eager_peak,
    "grads": lambda names: names["grads"]["layers.0.weight"].shape == (4, 16, 16),
    "stats": lambda names: torch.allclose(
        names["stats"].mean["layers.0.weight"], names["grads"]["layers.0.weight"].mean(0), atol=1e-6
    ),
}


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


# The tests of the integrations run the recipes for fine-tuning.
SNIPPETS = [code for page in PAGES if "fine-tuning" not in page for code in blocks(page, "python")]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text())
    for file, anchor in links:
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in [re.sub(r"\W+", "-", h.lower()).strip("-") for h in headings]


@pytest.mark.parametrize("code", SNIPPETS)
def test_snippets_run(code, graphs):
    layers = (layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.Tanh()))
    model, x = Net(lambda m, x: m.layers(x), layers=nn.Sequential(*layers)), torch.randn(512, 16)
    names = {"torch": torch, "memsave_fx": memsave_fx, "model": model, "x": x, "inputs": x[:4]}
    names |= {"targets": torch.arange(4), "loss_fn": F.cross_entropy}
    expected, given = torch.autograd.grad(model(x).sum(), [*model.parameters()]), set(names)
    exec(code, names)
    if "lean" in names or ".compile(" in code:
        found = torch.autograd.grad(names.get("lean", model)(x).sum(), [*model.parameters()])
        torch.testing.assert_close(found, expected)
        assert graphs
        return
    made = {name for name in names.keys() - given if not name.startswith("__")}
    assert made
    for name in made:
        assert RESULTS[name](names)


def test_commands_name_real_flags_and_models():
    lines = (line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines())
    commands = [shlex.split(line.split("memsave-fx")[1], True) for line in lines if "-fx " in line]
    assert commands
    for command in commands:
        assert callable(find_factory(parse(command)[0].model))
