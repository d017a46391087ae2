"""What the manual shows works."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.cli.arguments import parse
from memsave_fx.cli.main import main
from memsave_fx.cli.models import find_factory
from tests.helpers import Net

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


# What the snippets that compile nothing must give, by the name of their result.
RESULTS = {
    "train": lambda names: (
        getattr(names["train"].report, "peak" if "optimizer" in names else "measured_peak") > 0
    ),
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


LINES = [line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines()]
COMMANDS = sorted({line.split("memsave-fx ")[1] for line in LINES if "memsave-fx " in line})


def test_commands_name_real_flags_and_models():
    assert COMMANDS
    for command in COMMANDS:
        assert callable(find_factory(parse(shlex.split(command))[0].model))


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_commands_run(command, capsys):
    assert main(shlex.split(command)) == 0
    printed = capsys.readouterr().out
    assert "eager keeps" in printed
    if f"memsave-fx {command}\n" in (readme := (ROOT / "README.md").read_text()):
        assert printed.partition("\n\n  eager keeps")[0] in readme


@pytest.mark.slow
@pytest.mark.parametrize("line", [line for line in LINES if "torchrun" in line])
def test_the_distributed_example_runs_as_shown(line):
    words = shlex.split(line, comments=True)[2:]
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", *words]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "peak" in run.stdout
