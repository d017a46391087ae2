"""`memory` and `offload`."""

import copy
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx.devices import memory
from memsave_fx.machine import limit as room
from memsave_fx.meter import peak_bytes
from memsave_fx.options import Options
from tests.helpers import Net, assert_same, step, step_peak
from tests.models import chain, language_model

HELD = 2**30


@pytest.fixture
def machine(monkeypatch):
    """A process that holds exactly `HELD` bytes, so that small models meet its limit."""
    monkeypatch.setattr(memory.Host, "held", lambda self: HELD)
    monkeypatch.setattr(memory.Host, "allowance", lambda self, room: 0)
    monkeypatch.setattr(room, "STARTUP", 0)


def test_every_way_in_takes_what_the_limit_leaves(machine, way):
    model, x = chain()
    left = step_peak(model, model, x) // 2
    lean = way.check(model, x, memory=HELD + left, skip="tile")
    assert step_peak(lean, model, x) <= left
    assert way.recomputed


def test_a_refusal_names_a_memory_that_works(machine):
    model, x = chain()
    with pytest.raises(memsave_fx.BudgetError, match="holds already") as refusal:
        memsave_fx.step(lambda: model(x).sum(), memory="1GiB", skip="tile")()
    least = refusal.value.minimum
    train = memsave_fx.step(lambda: model(x).sum(), memory=least, skip="tile")
    train()
    assert peak_bytes(train) <= least - HELD


def test_room_is_left_for_state_until_the_weights_change(machine, planned):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(8, 256)
    size, optimizer = 4 * 4 * 256 * 257, torch.optim.SGD(model.parameters())
    lean = torch.compile(model, backend="memsave", options={"memory": HELD + 7 * size // 2})
    for _ in range(3):
        lean(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    first, later = (each.plans[0].budget / size for each in planned)
    assert 1.3 < first <= 1.5
    assert 3.2 < later <= 3.5


def test_auto_costs_nothing_where_the_step_fits(remade, followed, graphs):
    model, x = chain()
    for options in {"memory": "auto"}, {"budget": " Auto"}:
        train = memsave_fx.step(torch.compiler.disable(lambda: model(x).sum()), **options)
        train()
        followed.clear()
        train()
        assert followed and not any("backward" in name for name in followed)
    lean = torch.compile(model, backend="memsave", options={"memory": "auto"})
    assert_same(*(step(run, m, [x]) for run, m in ((copy.deepcopy(model),) * 2, (lean, model))))
    assert not remade
    assert "recompute" not in graphs[-1].code


def test_auto_raises_after_running_out_and_lowers_its_limit():
    limits, (model, x) = [], chain(nn.Dropout)

    @memsave_fx.step(memory="auto")
    @torch.compiler.disable
    def train():
        limits.append(train.fitter.memory.limit)
        loss = model(x).sum()
        if len(limits) < 3:
            raise torch.OutOfMemoryError("out of memory")
        return loss

    for calls in (1, 2):
        with pytest.raises(torch.OutOfMemoryError, match="lowered its limit"):
            train()
        assert len(limits) == calls
    train()
    assert limits[0] > limits[1] > limits[2]


def test_free_memory_heeds_the_container_and_the_other_ranks(tmp_path, monkeypatch):
    files = {
        "own": "4:memory:/a\n3:cpu:/\n0::/b/c\n",
        "memory/a/memory.limit_in_bytes": "900",
        "memory/a/memory.usage_in_bytes": "500",
        "memory/a/memory.stat": "total_inactive_file 100\n",
        "b/c/memory.max": "max",
        "b/memory.max": "700",
        "b/memory.current": "400",
        "b/memory.stat": "inactive_file 20\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    left = [*memory._left_in_cgroups(tmp_path, tmp_path / "own")]
    assert left == [500, 320]
    monkeypatch.setattr(memory, "_left_in_cgroups", lambda: left)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.Host().free() == 80


def unrepeatable(device="cpu"):
    """Its activations come from code that no replay can run."""

    def halved(m, x):
        for layer in m.layers:
            noise = torch.empty_like(x, device="cpu")
            noise.numpy()[:] = 0.5
            x = layer(x) * noise.to(x.device)
        return x.square().sum()

    model = Net(halved, layers=nn.ModuleList(nn.Linear(32, 32) for _ in range(16)))
    return model.to(device), torch.randn(1024, 32, device=device)


def test_activations_go_to_the_shelf_where_no_replay_would_do(tmp_path, remade, device):
    model, x = unrepeatable(device)
    budget = peak_bytes(lambda: model(x).backward(), device) // 4
    expected = [weight.grad for weight in model.parameters()]
    place = "cpu" if device == "cuda" else tmp_path
    train = memsave_fx.step(torch.compiler.disable(lambda: model(x)), budget=budget, offload=place)
    for _ in range(2):
        model.zero_grad()
        peak = peak_bytes(train, device)
        assert_same([weight.grad for weight in model.parameters()], expected)
    assert peak <= budget
    assert "fetch from the offload store" in remade
    assert not [*tmp_path.iterdir()]


def test_a_graph_that_no_plan_fits_offloads(tmp_path, remade):
    model, x = (
        nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12))),
        torch.randn(1024, 32),
    )
    options = {"budget": 7 * x.nbytes, "exclude": "*"}
    with pytest.raises(memsave_fx.BudgetError):
        memsave_fx.step(lambda: model(x).sum(), **options)()
    train = memsave_fx.step(lambda: model(x).sum(), offload=tmp_path, **options)
    train()
    assert peak_bytes(train) <= options["budget"]
    assert "fetch from the offload store" in remade
    assert train.report.peak <= options["budget"] < train.report.eager_peak


def test_the_backend_offloads_too(tmp_path, remade, backend):
    model, x = unrepeatable()
    model.forward = torch.compiler.disable(model.forward)
    budget = step_peak(model, model, x) // 4
    assert step_peak(backend(model, budget=budget, offload=tmp_path), model, x) <= budget
    assert "fetch from the offload store" in remade


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))
    options = {"accumulate": 2, "budget": "100KB", "offload": tmp_path}
    optimizer = torch.optim.SGD(model.parameters())
    train = memsave_fx.step(lambda: model(torch.ones(64)).sum(), optimizer=optimizer, **options)
    with pytest.raises(memsave_fx.MemsaveError, match="No space left"):
        train()


@pytest.mark.parametrize(
    ("given", "word"),
    [
        ({"memory": "50%"}, "a size"),
        ({"memory": 0.5}, "a size"),
        ({"memory": "lots"}, "a size"),
        ({"memory": "8GB", "budget": "min"}, "one of the two"),
        ({"offload": True}, "a directory"),
        ({"offload": __file__}, "no directory"),
        pytest.param(
            {"offload": "/dev/shm/x"},
            "itself in memory",
            marks=pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a tmpfs"),
        ),
    ],
)
def test_bad_options(given, word):
    with pytest.raises(memsave_fx.MemsaveError, match=word):
        Options.parse(given)


def test_options_as_people_type_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = Options.parse({"memory": " 24 gib", "offload": "~/a b "})
    assert (options.memory, options.offload) == (24 * 2**30, str(tmp_path / "a b"))
    assert Options.parse(options.to_dict()) == options
    model = nn.Linear(2, 2)
    with pytest.raises(memsave_fx.MemsaveError, match="on the CPU already"):
        memsave_fx.step(lambda: model.bias.sum(), offload="CPU")()


PROGRAM = """
import sys, torch, torch._dynamo, memsave_fx
from torch import nn
status = lambda key: int(open("/proc/self/status").read().split(key)[1].split()[1]) * 1024
layers = (f for _ in range(24) for f in (nn.Linear(1024, 1024), nn.GELU()))
model, x = nn.Sequential(*layers), torch.randn(2048, 1024)
limit, optimizer = status("VmRSS") + int(sys.argv[1]) * 2**20, torch.optim.AdamW(model.parameters())
options = {"memory": limit, "offload": sys.argv[2] or False}
train = memsave_fx.step(lambda: model(x).square().mean(), optimizer=optimizer, **options)
for _ in range(3):
    train()
assert status("VmHWM") <= limit, (status("VmHWM") - limit) / 2**20
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads the kernel's own gauge")
@pytest.mark.parametrize(("mebibytes", "offloads"), [(480, False), (300, True)])
def test_resident_memory_stays_within_the_limit(mebibytes, offloads, tmp_path):
    """Eager grows by 400 MiB of activations, 96 of gradients and 192 of state."""
    place = str(tmp_path) * offloads
    subprocess.run([sys.executable, "-c", PROGRAM, str(mebibytes), place], check=True)


RESIDENT = """
import sys, resource, psutil, torch, memsave_fx
from torch import nn
block = lambda: (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU(), nn.Tanh())
model = nn.Sequential(*(layer for _ in range(24) for layer in block()))
loss = lambda x: model(x).mean()
train = memsave_fx.step(loss) if sys.argv[1] == "lean" else lambda x: loss(x).backward()
train(torch.randn(8, 256))
start = psutil.Process().memory_info().rss
for _ in range(3):
    train(torch.randn(8192, 256))
print(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start)
"""


@pytest.mark.slow
def test_with_no_limit_resident_memory_falls_with_the_allocators_peak():
    command = [sys.executable, "-c", RESIDENT]
    lean, eager = (int(subprocess.check_output([*command, way])) for way in ("lean", "eager"))
    assert lean < eager


@pytest.mark.slow
def test_the_inputs_of_checkpointed_blocks_are_offloaded(tmp_path):
    model = language_model(
        lora=True, words=200, hidden_size=128, intermediate_size=256, num_hidden_layers=24
    )
    model.gradient_checkpointing_enable()
    tokens, eager = torch.randint(200, (8, 256)), copy.deepcopy(model)
    loss = lambda m: m(input_ids=tokens, labels=tokens).loss
    options = {"budget": "14MiB", "skip": "tile"}  # the 24 inputs take 24 MiB
    with pytest.raises(memsave_fx.BudgetError):
        memsave_fx.step(loss, **options)(model)
    train = memsave_fx.step(loss, offload=tmp_path, **options)
    train(model), model.zero_grad()
    assert peak_bytes(lambda: train(model)) <= 14 * 2**20
    loss(eager).backward()
    assert_same(*([w.grad for w in m.parameters()] for m in (model, eager)))


def test_a_plan_serves_as_long_as_it_fits_what_memory_leaves(monkeypatch, machine, planned):
    model, x = chain()
    left = 4 * step_peak(model, model, x)
    train = memsave_fx.step(lambda: model(x).sum(), memory=HELD + left, skip="tile")
    for taken in 0, left // 2:
        monkeypatch.setattr(memory.Host, "held", lambda self, taken=taken: HELD + taken)
        train(), model.zero_grad()
    assert len(planned) == 1
    monkeypatch.setattr(memory.Host, "held", lambda self: HELD + left - left // 8)
    train(), model.zero_grad()
    assert len(planned) == 2
    assert peak_bytes(train) <= left // 8
