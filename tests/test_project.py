"""The package as a user gets it: built, installed elsewhere, and through its examples."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

ROOT = Path(__file__).parent.parent


def python(*args, **options):
    run = subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a script of `examples/`, in this process because importing torch takes seconds."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_backend_works_from_an_installed_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "memsave_fx", source / "memsave_fx")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    program = """
import sys, torch
x = torch.randn(64, 64, requires_grad=True)
f = lambda x: (x * 2).relu() * 3
torch.compile(f, backend="memsave", options={"verbose": True})(x).sum().backward()
assert torch.equal(x.grad, (x > 0) * 6.0)
print(sys.modules["memsave_fx"].__file__)
"""
    printed = python("-c", program, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert "relu_bitmask" in printed
    assert str(site) in printed
    assert (site / "bin/memsave-fx").exists()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_quickstart_runs_outside_the_checkout(way, tmp_path):
    site, bare = tmp_path / "site", ("--no-deps", "--no-build-isolation")
    source = f"git+{ROOT.as_uri()}"
    if way == "wheel":
        python("-m", "pip", "wheel", *bare, "--wheel-dir", tmp_path, source)
        (source,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", *bare, "--target", site, source)
    where = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    assert str(site) in python("-c", "import memsave_fx; print(memsave_fx.__file__)", **where)
    script = shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    printed = python(script, "--batch=8", "--size=128", "--steps=2", "--device=cpu", **where)
    eager, lean = map(int, re.findall(r"peak +(\d+) MiB", printed))
    assert lean < 0.8 * eager


@pytest.mark.slow
def test_quickstart(example):
    printed = example("quickstart", "--batch=8", "--size=128", "--steps=2", "--device=cpu")
    eager, lean = map(int, re.findall(r"peak +(\d+) MiB", printed))
    assert lean < 0.8 * eager
    assert "recompute_" in printed
    assert float(printed.split()[-1]) < 1e-4


@pytest.mark.slow
def test_fit_budget(example, tmp_path):
    plot = tmp_path / "memory.png"
    sizes = "--batch=8", "--size=128", "--budget=150MiB"
    printed = example("fit_budget", *sizes, "--plot", plot)
    assert float(re.search(r"measured peak ([\d.]+) MiB", printed)[1]) <= 150
    assert "recomputed" in printed
    assert plot.exists()


@pytest.mark.parametrize(
    ("name", "arguments", "share"),
    [
        pytest.param("activation", ["--batch=4", "--size=96"], 0.7, marks=pytest.mark.slow),
        ("gp_kernel", ["--images=20"], 0.25),
        ("language_loss", ["--words=8000", "--batch=2"], 0.5),
    ],
)
def test_tiling_examples(example, name, arguments, share):
    printed = example(name, *arguments)
    peaks = dict(re.findall(r"(eager|memsave) +peak +(\d+) MiB", printed))
    assert int(peaks["memsave"]) < share * int(peaks["eager"])


@pytest.mark.slow
def test_out_of_memory_example():
    printed = python(ROOT / "examples/out_of_memory.py", "--device=cpu")
    assert "can't allocate memory" in printed
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first


def test_per_sample_example(example):
    printed = example("per_sample", "--batch=8")
    assert [float(error) < 1e-4 for error in re.findall(r"error (\S+)", printed)] == [True] * 4


@pytest.mark.slow
def test_trainer_example(example):
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("needs to download distilgpt2")
    printed = example("trainer_lora", "--steps=2", "--batch=2", "--length=64")
    eager, lean = (line.split() for line in printed.splitlines() if " peak " in line)
    assert int(lean[2]) < 0.6 * int(eager[2])
    assert [*map(float, lean[5:])] == pytest.approx([*map(float, eager[5:])], abs=1e-3)
    assert "loads without memsave_fx" in printed
