"""What the manual shows works."""

import copy
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.cli.arguments import parse
from memsave_fx.cli.main import main
from memsave_fx.cli.models import find_factory
from tests.helpers import Net, assert_same
from tests.steps import mlp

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


# The tests of the trainers run the recipes for fine-tuning.
_, GAN, ACCUMULATION = blocks("docs/step.md", "python")
OTHERS = (GAN, ACCUMULATION, *blocks("docs/fine-tuning.md", "python"))
SNIPPETS = [code for page in PAGES for code in blocks(page, "python") if code not in OTHERS]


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
ALL_COMMANDS = sorted({line.split("memsave-fx ")[1] for line in LINES if "memsave-fx " in line})
COMMANDS = [command for command in ALL_COMMANDS if command.startswith("explain")]


def test_commands_name_real_flags_and_models():
    assert COMMANDS
    for command in set(ALL_COMMANDS) - set(COMMANDS):
        flags, _ = parse(shlex.split(command))
        assert flags.script or flags.module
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


def test_the_recipe_for_a_gan(graphs):
    def prepare():
        torch.manual_seed(0)
        names = {"generator": mlp(2, 16), "critic": mlp(2, 16), "batches": torch.randn(3, 2, 8, 16)}
        for name in ("generator", "critic"):
            names[f"{name}_optimizer"] = torch.optim.Adam(names[name].parameters())
        return SimpleNamespace(**names, F=F, memsave_fx=memsave_fx)

    lean, eager = prepare(), prepare()
    exec(GAN, vars(lean))
    for real, noise in eager.batches:
        eager.critic.zero_grad()
        scores = -eager.critic(real), eager.critic(eager.generator(noise).detach())
        sum(F.softplus(score).mean() for score in scores).backward()
        eager.critic_optimizer.step()
        eager.generator.zero_grad()
        F.softplus(-eager.critic(eager.generator(noise))).mean().backward()
        eager.generator_optimizer.step()
    assert graphs
    for name in ("generator", "critic"):
        assert_same(getattr(lean, name).state_dict(), getattr(eager, name).state_dict())


def test_the_recipe_for_accumulation(graphs):
    model, batches = mlp(2, 16), torch.randn(8, 2, 4, 16)
    eager = copy.deepcopy(model)
    lean, optimizer = (torch.optim.Adam(each.parameters()) for each in (model, eager))
    names = {
        "model": model,
        "optimizer": lean,
        "batches": batches,
        "F": F,
        "memsave_fx": memsave_fx,
    }
    exec(ACCUMULATION, names)
    for group in batches.split(4):
        for inputs, targets in group:
            (F.mse_loss(eager(inputs), targets) / 4).backward()
        nn.utils.clip_grad_norm_(eager.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert graphs
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.slow
def test_the_recipe_for_a_script():
    (line,) = (line for line in LINES if "plain_script" in line)
    words = shlex.split(line)
    commands = ["-m", "memsave_fx", *words[1:]], words[words.index("examples/plain_script.py") :]
    printed = (subprocess.check_output([sys.executable, *c], cwd=ROOT, text=True) for c in commands)
    lean, eager = (re.findall(r"loss (\S+), peak (\d+)", text) for text in printed)
    assert len(lean) == 3
    for (loss, peak), (expected, most) in zip(lean, eager, strict=True):
        assert float(loss) == pytest.approx(float(expected), rel=1e-2)
        assert int(peak) < 0.55 * int(most)
