"""Plans on disk spare a second process its planning, and can never change its results."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from memsave_fx.ir.plan import Plan
from memsave_fx.runtime import cache
from tests.helpers import Net


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEMSAVE_CACHE_DIR", str(tmp_path / "plans"))
    return tmp_path / "plans"


def model():
    torch.manual_seed(0)
    layers = (layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1)))
    return Net(lambda m, x: m.layers(x).square().mean(), layers=nn.Sequential(*layers))


def train(way, rows=512, **options):
    torch.compiler.reset()
    way.check(model(), torch.randn(rows, 64), **{"budget": "min", **options})
    assert way.recomputed


def test_a_stored_plan_is_the_plan_that_was_made(way, folder, planned):
    train(way)
    train(way)
    assert len(planned) == 1
    assert way.graphs[0] is not way.graphs[-1]
    assert way.graphs[0].code == way.graphs[-1].code
    (file,) = folder.iterdir()
    stored = json.loads(file.read_text())
    assert stored["format"] == cache.FORMAT
    assert [Plan.from_json(row) for row in stored["plans"]] == planned[0].plans


@pytest.mark.parametrize("change", [{"rows": 700}, {"budget": "80%"}, {"skip": "dropout"}])
def test_another_call_gets_another_plan(backend, folder, planned, change):
    train(backend)
    train(backend, **change)
    assert len(planned) == len([*folder.iterdir()]) == 2


def test_another_version_plans_again(backend, folder, planned, monkeypatch):
    train(backend)
    monkeypatch.setattr(cache, "_versions", lambda: "later")
    train(backend)
    assert len(planned) == 2


DAMAGE = {
    "empty": lambda text: "",
    "cut short": lambda text: text[: len(text) // 2],
    "edited": lambda text: text.replace("true", "false"),
    "another format": lambda text: text.replace('"format": 1', '"format": 2'),
    "no text": lambda text: "\xff\xfe",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_plan_is_made_again(backend, folder, planned, damage):
    train(backend)
    (file,) = folder.iterdir()
    whole = file.read_text()
    file.write_text(DAMAGE[damage](whole), "latin-1")
    train(backend)
    assert len(planned) == 2
    assert file.read_text() == whole


def test_a_folder_that_cannot_be_written_costs_only_time(backend, folder, planned, log):
    folder.write_text("a file of the user's")
    train(backend)
    assert any("Could not store" in line for line in log)
    assert folder.read_text() == "a file of the user's"


@pytest.mark.parametrize("value", ["", " "])
def test_an_empty_setting_turns_it_off(backend, planned, monkeypatch, tmp_path, value):
    monkeypatch.setenv("MEMSAVE_CACHE_DIR", value)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    train(backend)
    train(backend)
    assert len(planned) == 2
    assert not [*tmp_path.iterdir()]


def test_the_plans_used_longest_ago_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3 * 4096)
    for age, key in enumerate("abc"):
        cache.store(key, [Plan(budget=age)])
        os.utime(cache._file(key), (age, age))
    (folder / "notes.json").write_text("mine" * 10_000)
    cache.load("a")
    cache.store("d", [Plan()])
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]
    assert (folder / "notes.json").exists()


def test_a_reader_never_sees_half_of_a_write(folder):
    def rank(number):
        for _ in range(20):
            cache.store("shared", [Plan(budget=number, notes=("x" * 100_000,))])
            assert cache.load("shared")[0].budget in range(4)

    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(rank, range(4)))
    assert len([*folder.iterdir()]) == 1


def test_a_module_whose_code_is_unknown_is_not_stored(rewrite, folder, planned):
    net = model()
    net.layers[1].register_forward_hook(lambda *_: None)
    rewrite.check(net, torch.randn(512, 64))
    assert planned
    assert not folder.exists()


def test_planning_and_loading_are_logged(backend, folder, log):
    train(backend)
    train(backend)
    assert [line.split()[0] for line in log] == ["Planned", "Loaded"]


SCRIPT = """
import logging, torch
from torch import nn
logging.basicConfig(level="INFO")
torch.manual_seed(0)
model = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(64, 64), nn.GELU())))
lean = torch.compile(model, backend="memsave", options={"budget": "min"})
lean(torch.randn(512, 64)).sum().backward()
print(model[0].weight.grad.sum().item())
"""


@pytest.mark.slow
def test_a_second_process_does_not_plan(folder):
    command = [sys.executable, "-c", SCRIPT]
    first, second = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert "Planned" in first.stderr
    assert "Loaded" in second.stderr and "Planned" not in second.stderr
    assert float(first.stdout) == float(second.stdout)
