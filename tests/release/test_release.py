"""What the releases offer and store goes on working. They wrote the files beside this one."""

import copy
import inspect
import json
import pickle
import pkgutil
from dataclasses import fields
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.cli.main import main
from tests.helpers import assert_same, image, step, step_peak

HERE = Path(__file__).parent
SIGNATURES = dict(line.split(": ") for line in (HERE / "signatures.txt").read_text().splitlines())
REPORT = {"eager_peak", "peak", "no_grad_peak", "storages", "notes", "stopped", "budget"}
STORAGE = {"bytes", "shape", "dtype", "module", "source", "op", "action", "reason"}
RULES = ["conv", "linear", "batch_norm", "relu", "dropout", "pool", "pad", "recompute", "tile"]


def cnn():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Flatten())


def spelled(parameter):
    kind = {"VAR_POSITIONAL": "*", "KEYWORD_ONLY": "kw ", "VAR_KEYWORD": "**"}
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return kind.get(parameter.kind.name, "") + parameter.name + default


@pytest.mark.parametrize("name", SIGNATURES)
def test_function_takes_its_arguments(name):
    parameters = inspect.signature(
        pkgutil.resolve_name(":".join(name.rsplit(".", 1)))
    ).parameters.values()
    released = SIGNATURES[name].split(", ")
    # A later release may add keyword arguments that have defaults.
    found = [s for s in map(spelled, parameters) if s in released or not s.startswith("kw ")]
    assert found == released


def test_exports_errors_and_entry_points():
    functions = {name.split(".")[1] for name in SIGNATURES} - {"backend", "module", "meter"}
    assert {*memsave_fx.__all__} >= {*functions, "BudgetError", "CaptureError", "MemsaveError"}
    ops = {name.split(".")[2] for name in SIGNATURES if ".ops." in name}
    assert {*memsave_fx.ops.__all__} >= ops
    assert issubclass(memsave_fx.MemsaveError, RuntimeError)
    for error in (memsave_fx.BudgetError, memsave_fx.CaptureError, memsave_fx.errors.OptionError):
        assert issubclass(error, memsave_fx.MemsaveError)
    assert issubclass(memsave_fx.errors.OptionError, ValueError)
    assert entry_points(group="console_scripts")["memsave-fx"].load() is main
    assert callable(entry_points(group="torch_dynamo_backends")["memsave"].load())


def test_options_and_results(way):
    options = {"budget": "1GiB", "only": RULES, "skip": "pad", "exclude": "0", "verbose": False}
    options |= {"compiler": "eager", "inductor_mode": None}
    model, x = cnn(), image()
    way.check(model, x, **options)
    report = memsave_fx.explain(model, (x,), {}, loss_fn=torch.sum, capture=way.name, **options)
    assert report.to_dict().keys() >= REPORT
    assert report.to_dict()["storages"][0].keys() >= STORAGE
    assert {*vars(report.storages[0])} >= STORAGE
    assert {*dir(report)} >= {*REPORT, "code", "plot"}
    stats = memsave_fx.per_sample_stats(model, F.cross_entropy, x, torch.arange(4), clip=1.0)
    assert {field.name for field in fields(stats)} >= {"norms", "mean", "variance", "clipped_sum"}


def test_flags_and_the_keys_of_the_json(tmp_path, capsys):
    line = f"""
        explain {__file__}:cnn --input 2,3,8,8 --freeze conv --train 2 --input-grad --eval
        --dtype float32 --autocast bf16 --device cpu --budget 60KB --only {",".join(RULES)}
        --skip pad --exclude 0 --compiler eager --capture rewrite --verbose --graph
        --plot {tmp_path / "plot.png"} --json --measure --largest-batch
    """
    assert main(line.split()) == 0
    found = json.loads(capsys.readouterr().out)
    assert found.keys() >= {*REPORT, "batch", "held", "graph", "measured", "largest_batch"}
    assert found["held"].keys() >= {"weights", "trained", "inputs"}
    assert found["measured"].keys() >= {"eager_peak", "peak"}
    assert found["largest_batch"].keys() >= {"eager", "memsave"}
    assert main([*line.split(), "--inductor-mode", "default"]) == 2
    assert "no effect without" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])


def test_pickle_opens_and_trains_with_its_options(rewrite):
    """It was made with budget="min", skip="pool" and exclude="0"."""
    stored = pickle.loads((HERE / "format_1.pickle").read_bytes())
    lean, x = stored["module"], image(8, 4, 32, 32)
    eager = copy.deepcopy(nn.Sequential(*lean.children()))
    for _ in range(2):
        assert_same(step(lean, lean, [x]), step(eager, eager, [x]))
    assert rewrite.replays("conv") and not rewrite.replays("recompute_0_")
    assert step_peak(lean, lean, x) < step_peak(eager, eager, x)
    assert [op.__name__ for op in stored["ops"]] == [
        name.split(".")[2] for name in SIGNATURES if ".ops." in name
    ]
    assert stored["error"].minimum == 7


def test_the_second_formats_module_and_step_open_and_train(graphs):
    """The step was made with accumulate=2, clip=0.5 and budget="min"."""
    stored, x = pickle.loads((HERE / "format_2.pickle").read_bytes()), image(8, 4)
    lean, train = stored["module"], stored["step"]
    eager = copy.deepcopy(nn.Sequential(*lean.children()))
    assert_same(step(lean, lean, [x]), step(eager, eager, [x]))
    eager = copy.deepcopy(train.function)
    for _ in range(2):
        train(x)
        (eager(x) / 2).backward()
    nn.utils.clip_grad_norm_(eager.parameters(), 0.5)
    torch.optim.SGD(eager.parameters(), 0.1, momentum=0.9).step()
    assert_same(train.function.state_dict(), eager.state_dict())
    assert len(graphs) == 3


def test_the_second_formats_report_keys():
    report = memsave_fx.explain(cnn(), (image(),), optimizer="adamw", memory="8GiB").to_dict()
    for path in (HERE / "format_2_keys.txt").read_text().split():
        found = report
        for key in path.split("."):
            found = found[0] if isinstance(found, list) else found
            assert key in found, path
            found = found[key]
