import json
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import memsave_fx
from memsave_fx.cli.inputs import Input
from memsave_fx.cli.main import main
from memsave_fx.explain.run import largest_batch
from memsave_fx.trace import probe

MODELS = """
import torch
from torch import nn

def cnn():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1))

def tokens():
    blocks = [(nn.LayerNorm(32), nn.GELU()) for _ in range(6)]
    return nn.Sequential(nn.Embedding(10, 32), *sum(blocks, ()), nn.Linear(32, 1))

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(10, int(torch.tensor(16)))

    def forward(self, x, words):
        return (self.words(words) * x).relu().sum()

def number():
    return 3

def broken():
    raise KeyError("no such layer")

built = cnn()
"""
CNN = "own.py:cnn --input 8,8,32,32 --device cpu"


@pytest.fixture(autouse=True)
def own_models(tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("own", None)


@pytest.fixture
def explain(capsys):
    def run(line):
        assert main(["explain", *line.split()]) == 0, capsys.readouterr().err
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return run


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("64,3,224,224", (None, (64, 3, 224, 224), None)),
        ("64x3X224x224", (None, (64, 3, 224, 224), None)),
        ("(64, 3, 224, 224)", (None, (64, 3, 224, 224), None)),
        ("[64 3]", (None, (64, 3), None)),
        ("(5,)", (None, (5,), None)),
        ("4x512:int64", (None, (4, 512), torch.int64)),
        ("4,512,long", (None, (4, 512), torch.int64)),
        ("ids=(4, 512) torch.int32", ("ids", (4, 512), torch.int32)),
        ("x=4x8:bf16", ("x", (4, 8), torch.bfloat16)),
    ],
)
def test_input_spellings(text, expected):
    assert Input.parse(text) == Input(*expected)


def test_says_what_the_library_says(explain):
    found = explain(f"{CNN} --freeze conv --json --graph --verbose")
    model = sys.modules["own"].cnn()
    for layer in model[:-1:3]:
        layer.requires_grad_(False)
    report = memsave_fx.explain(model, (torch.randn(8, 8, 32, 32),))
    assert (found["eager_peak"], found["peak"]) == (report.eager_peak, report.peak)
    assert found["peak"] < found["eager_peak"]
    assert found["held"]["trained"] == 4 * 16 * 4
    assert "def forward" in found["graph"]


def test_text_graph_and_plot(explain, tmp_path):
    printed = explain("own:cnn --input 8x8x32x32 --freeze all --eval --graph --plot memory.png")
    assert "relu_bitmask" in printed
    assert "compressed" in printed
    assert (tmp_path / "memory.png").stat().st_size > 5000


def test_options_reach_the_compiler(explain):
    found = explain(f"{CNN} --freeze all --eval --only batch_norm,relu --skip relu --json --graph")
    assert "memsave_fx_ops" in found["graph"]
    assert "relu_bitmask" not in found["graph"]


def test_several_inputs_and_a_factory_that_needs_real_tensors(explain):
    found = explain("own.py:Pair --input 64,16 --input words=64:int64 --dtype fp64 --json")
    assert found["held"] == {"weights": 10 * 16 * 8, "trained": 10 * 16 * 8, "inputs": 64 * 17 * 8}


@pytest.mark.parametrize("capture", ["backend", "rewrite"])
def test_measured_peaks_are_near_the_predicted(explain, capture):
    found = explain(f"{CNN} --budget 2MiB --measure --json --capture {capture}")
    assert found["measured"]["peak"] <= 2**21 < found["measured"]["eager_peak"]
    for key, measured in found["measured"].items():
        assert found[key] == pytest.approx(measured, rel=0.1)


@pytest.mark.slow
def test_largest_batch_fits_and_the_next_does_not(explain):
    printed = explain("own.py:cnn --input 99,8,32,32 --device cpu --budget 2MiB --largest-batch")
    eager, lean = map(int, re.search(r"(\d+) in eager and (\d+) with memsave", printed).groups())
    assert 0 < eager < lean
    model, batch = sys.modules["own"].cnn(), lambda size: (torch.randn(size, 8, 32, 32),)
    assert memsave_fx.explain(model, batch(eager)).eager_peak <= 2**21
    assert memsave_fx.explain(model, batch(eager + 1)).eager_peak > 2**21
    with pytest.raises(memsave_fx.BudgetError):
        memsave_fx.explain(model, batch(lean + 1), budget="2MiB")


def test_longest_context_fits_and_the_next_does_not(explain):
    line = "own.py:tokens --input 2x64:int64 --device cpu --budget 1MiB --longest-context --json"
    eager, lean = explain(f"{line} --skip tile")["longest_context"].values()
    assert 64 < eager < lean
    model, rows = sys.modules["own"].tokens(), lambda n: (torch.ones(2, n, dtype=torch.int64),)
    assert memsave_fx.explain(model, rows(eager)).eager_peak <= 2**20
    assert memsave_fx.explain(model, rows(eager + 1)).eager_peak > 2**20


@settings(derandomize=True, database=None)
@given(st.integers(0, 10**6), st.integers(1, 1000), st.integers(0, 10**7), st.integers(1, 300))
def test_search_is_exact_and_short(floor, slope, budget, start):
    tried = []
    peak = lambda batch: max(floor, 1000 + slope * batch)
    found = largest_batch(lambda batch: tried.append(batch) or peak(batch), budget, start)
    assert found == (max(0, (budget - 1000) // slope) if floor <= budget else 0)
    assert len(tried) < 40


@pytest.mark.parametrize(
    "line",
    [
        "torchvision:squeezenet1_1 --input 2,3,64,64 --skip recompute --freeze all",
        "timm:test_resnet --input 2,3,64,64 --skip recompute --freeze all",
    ],
)
def test_libraries(explain, line):
    pytest.importorskip(line.partition(":")[0])
    assert "compressed" in explain(line)


@pytest.mark.slow
def test_seven_billion_parameters_in_little_memory(tmp_path):
    """Two layers, so that the test is short, but each sixteen times the size of Llama 2's."""
    sizes = {"hidden_size": 16384, "intermediate_size": 44032, "num_hidden_layers": 2}
    config = {"model_type": "llama", "num_attention_heads": 128, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    program = """
import re, sys
from memsave_fx.cli.main import main
main(["explain", "hf:.", "--input", "1x512", "--json", "--device", "cpu"])
print(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0], file=sys.stderr)
"""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    found = json.loads(run.stdout)
    assert found["stopped"] is None
    assert found["peak"] > found["held"]["trained"] > 4 * 7e9
    assert int(run.stderr.split()[-1]) * 1024 < 2**31


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("resnet50 --input 1,3", "torchvision:NAME"),
        ("torchvision:resnet_50 --input 1,3", "resnet50"),
        ("nowhere.py:cnn --input 1,3", "no file"),
        ("no_such_module:cnn --input 1,3", "Cannot import"),
        ("own.py:cn --input 1,3", "nearest are: cnn"),
        ("own.py:built --input 1,3", "no factory"),
        ("own.py:number --input 1,3", "not a module"),
        ("own.py:broken --input 1,3", "no such layer.*own.py:"),
        ("own.py:cnn", "--input"),
        ("own.py:cnn --input 8,three", "Unknown dtype"),
        ("own.py:cnn --input 8,0", "positive"),
        ("own.py:cnn --input 8,-1", "positive"),
        ("own.py:cnn --input 8,5,32,32", "Does --input fit"),
        ("own.py:Pair --input 8,16", "words"),
        (f"{CNN} --budget lots", "Cannot read the budget"),
        (f"{CNN} --budget 1KiB", "smallest budget"),
        (f"{CNN} --only relus", "valid ones"),
        (f"{CNN} --exclude head", "matches no module"),
        (f"{CNN} --freeze linear", "matches no parameter"),
        (f"{CNN} --largest-batch --budget 50%", "needs a size"),
        (f"{CNN} --longest-context", "needs a size"),
        (f"{CNN} --plot nowhere/memory.png", "no folder"),
        (f"{CNN} --plot memory.txt", ".png"),
        (f"{CNN} --dtype int64", "floating"),
        (f"{CNN} --device cuda:99", "cpu"),
    ],
)
def test_a_mistake_gets_one_line(capsys, line, cause):
    assert main(["explain", *line.split()]) != 0
    printed = capsys.readouterr()
    assert printed.out == ""
    assert re.fullmatch(f"memsave-fx: .*{cause}.*\n", printed.err)


def test_progress_shows_only_on_a_terminal(capsys, monkeypatch):
    line = ["explain", "own.py:Pair", "--input", "4,16", "4:long"]
    assert main(line) == 0
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(line) == 0
    assert "Planning..." in capsys.readouterr().err


def test_large_products_in_half_precision_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "wide.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4096, 4096)")
    probed = []
    monkeypatch.setattr(probe, "_probe_all", lambda ks: probed.extend(k.name for k in ks))
    command = "explain wide.py:build --input 1024,4096 --device cpu --budget min --dtype"
    main([*command.split(), "bf16"])
    assert probed
    assert "addmm" not in probed
    main([*command.split(), "float32"])
    assert "addmm" in probed


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("own.py:cnn --input 1000000000,8,32,32", "too large to plan"),
        ("Qwen/Qwen2.5-0.5B --input 1x8", "write hf:Qwen/Qwen2.5-0.5B"),
    ],
)
def test_a_slip_is_named_at_once(capsys, line, message):
    assert main(["explain", *line.split()]) == 2
    assert message in capsys.readouterr().err
