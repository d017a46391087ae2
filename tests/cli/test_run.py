"""`memsave-fx run` runs a script as `python` would."""

import json
import os
import subprocess
import sys

import pytest

from memsave_fx.cli.main import main

LOOKS_ROUND = """
import json, logging, pickle, sys
import beside

logging.basicConfig(level="INFO", stream=sys.stdout)
logging.getLogger("memsave_fx").info("as of a plan") if "memsave_fx" in sys.modules else None

class Own: ...

seen = sys.argv, __name__, __file__, sys.path[0], __spec__ and __spec__.name, beside.WORD
__builtins__.print(json.dumps([*seen, type(pickle.loads(pickle.dumps(Own()))) is Own]))
if "fail" in sys.argv:
    raise KeyError("the script's own")
sys.exit(3)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "my work").mkdir()
    for home in (tmp_path, tmp_path / "my work"):
        (home / "train.py").write_text(LOOKS_ROUND, encoding="utf-8-sig")
        (home / "beside.py").write_text(f"WORD = {home.name!r}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)


@pytest.mark.parametrize(
    "words",
    [
        ["my work/train.py", "--memory", "own", "-m", "--help", "--", "a b"],
        pytest.param(["-m", "train", "--budget", "x"], marks=pytest.mark.slow),
        pytest.param(["train.py", "fail"], marks=pytest.mark.slow),
    ],
)
def test_the_script_cannot_tell(folder, words):
    found, expected = python("-m", "memsave_fx", "run", "--budget=1GiB", *words), python(*words)
    assert json.loads(found.stdout) == json.loads(expected.stdout)
    assert (found.returncode, found.stderr) == (expected.returncode, expected.stderr)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script"),
        (["trian.py"], "no file trian.py"),
        (["--memory", "lots", "train.py"], "Cannot read the memory"),
        (["--offload", "cuda", "train.py"], "or a directory"),
    ],
)
def test_a_mistake_gets_one_line_and_runs_nothing(folder, capsys, words, message):
    environment = dict(os.environ)
    assert main(["run", *words]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert os.environ == environment


RANKS = """
import torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = (m for _ in range(12) for m in (nn.Linear(64, 64), nn.GELU()))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(3):
    optimizer.zero_grad()
    with torch.profiler.profile(profile_memory=True) as trace:
        model(torch.randn(2048, 64)).sum().backward()
    optimizer.step()
if dist.get_rank() == 0:
    gelus = sum(event.name == "aten::gelu" for event in trace.events())
    print(gelus, sum(weight.double().sum().item() for weight in model.parameters()))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_it_works_under_torchrun(folder):
    (folder / "ranks.py").write_text(RANKS)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    expected = python(*torchrun, "ranks.py").stdout.split()
    found = python(*torchrun, "-m", "memsave_fx", "run", "--budget=9MiB", "ranks.py").stdout.split()
    assert int(found[0]) > int(expected[0]) and found[1] == expected[1]
