"""`memory` and `offload`."""

import contextlib
import copy
import errno
import io
import mmap
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import memsave_fx
from memsave_fx.devices import memory
from memsave_fx.ir.tensors import tensors_in
from memsave_fx.machine import limit as room
from memsave_fx.machine.offload import OffloadStore
from memsave_fx.machine.state_size import StateMeter
from memsave_fx.machine.weights import weights_of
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


class ByHand:
    """Like a fused update, it moves no version."""

    def __init__(self, weights):
        self.weights = list(weights)

    def step(self):
        for weight in self.weights:
            weight.data.sub_(weight.grad, alpha=0.01)

    def zero_grad(self):
        for weight in self.weights:
            weight.grad = None


@pytest.mark.parametrize("make", [ByHand, partial(torch.optim.AdamW, fused=True)])
def test_room_is_left_for_state_until_the_first_update(machine, planned, make):
    model, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(8, 256)
    size, optimizer = 4 * 4 * 256 * 257, make(model.parameters())
    lean = torch.compile(model, backend="memsave", options={"memory": HELD + 7 * size // 2})
    for _ in range(3):
        lean(x).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    first, later = (each.plans[0].budget / size for each in planned)
    assert 1.3 < first <= 1.5
    assert 3.2 < later <= 3.5


@pytest.mark.parametrize("is_resumed", [False, True])
def test_no_room_is_left_for_state_that_will_not_come(machine, planned, is_resumed):
    model, x = nn.Linear(512, 512), torch.randn(8, 512)
    optimizer = (torch.optim.AdamW if is_resumed else torch.optim.SGD)(model.parameters())
    if is_resumed:
        model(x).sum().backward(), optimizer.step(), optimizer.zero_grad()
    room = 4 * model.weight.nbytes
    torch.compile(model, backend="memsave", options={"memory": HELD + room})(x).sum().backward()
    assert planned[0].plans[0].budget > 0.9 * room


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("bits", [8, 32])
def test_the_state_of_another_librarys_optimizer_is_measured(bits, dtype):
    bnb = pytest.importorskip("bitsandbytes")
    weight = nn.Parameter(torch.randn(512, 512, dtype=dtype))
    optimizer, meter = bnb.optim.AdamW([weight], optim_bits=bits), StateMeter()
    before = weight.clone(), torch.get_rng_state()
    coming = meter.coming(optimizer, weights_of(optimizer))
    assert_same((weight, torch.get_rng_state()), before)
    assert not optimizer.state and not coming.is_guess
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    real = sum(tensor.nbytes for tensor in tensors_in(optimizer.state[weight]))
    assert coming.nbytes == pytest.approx(real, rel=0.05)
    assert meter.coming(optimizer, weights_of(optimizer)).nbytes == 0


def test_an_unknown_optimizer_is_not_tried_and_not_refused_for_a_guess(machine):
    class Own(torch.optim.SGD):
        def step(self):
            calls.append(self)
            super().step()

    calls, model = [], nn.Linear(512, 512)
    settings = {"optimizer": Own(model.parameters()), "memory": HELD + 6 * model.weight.nbytes}
    train = memsave_fx.step(lambda: model(torch.ones(512)).sum(), **settings)
    with pytest.warns(UserWarning, match="memsave") as caught:
        train()
    assert any("expects of the optimizer's state" in str(each.message) for each in caught)
    assert calls == [settings["optimizer"]]


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_with_room_to_spare_the_update_is_the_optimizers_own(kind):
    def updates(**limit):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        train = memsave_fx.step(lambda: model(torch.ones(64)).sum(), optimizer=optimizer, **limit)
        train()
        with torch.profiler.profile() as trace:
            train()
        names = [event.name for event in trace.events()]
        return names.count("aten::_foreach_sqrt") + names.count("aten::_fused_adamw_"), model

    (roomy, first), (tight, second) = updates(memory="auto"), updates(budget="120KB")
    assert (roomy, tight) == (1, 16)
    assert_same(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(("second", "fits"), [(3, True), (9, False)])
def test_each_card_has_a_limit_of_its_own(monkeypatch, second, fits):
    """Each of two 16 GiB cards gets 3 GiB of gradients and 6 of state."""
    with FakeTensorMode():
        weights = [torch.empty(2**26, device=f"cuda:{i // 12}").requires_grad_() for i in range(24)]
    monkeypatch.setattr(memory.Gpu, "held", lambda self: (3, second)[self._device.index] * 2**30)
    monkeypatch.setattr(memory.Gpu, "bounded", lambda *_: contextlib.nullcontext())
    fitter = memsave_fx.step(lambda: 0, optimizer=torch.optim.AdamW(weights), memory="16GiB").fitter
    fitter.prepare(None)
    if fits:
        budget = fitter.options(held=0).budget
        assert budget.is_split and 3 * 2**30 < budget.nbytes < 10 * 2**30
    else:
        with pytest.raises(memsave_fx.BudgetError, match="on cuda:1"):
            fitter.run((), int)


def test_gradients_on_several_devices_are_counted_once(machine, monkeypatch):
    monkeypatch.setattr(room.MemoryLimit, "is_split", True)
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    optimizer, size = torch.optim.SGD(model.parameters()), 8 * model[0].weight.nbytes
    loss = torch.compiler.disable(lambda: model(torch.ones(256)).sum())
    memsave_fx.step(loss, memory=HELD + 3 * size // 2)()
    assert all(weight.grad is not None for weight in optimizer.param_groups[0]["params"])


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
        "b/memory.high": "600",
        "b/memory.stat": "inactive_file 20\nactive_file 200\nfile_dirty 30\nfile_mapped 70\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    left = [*memory._left_in_cgroups(tmp_path, tmp_path / "own")]
    assert left == [500, 420, 320]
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


def test_offloading_needs_no_call_that_only_linux_has(tmp_path, monkeypatch):
    for owner, name in (os, "posix_fallocate"), (os, "preadv"), (mmap, "MADV_DONTNEED"):
        monkeypatch.delattr(owner, name, raising=False)
    store, data = OffloadStore(str(tmp_path)), torch.randint(255, (3, 5000), dtype=torch.uint8)
    assert_same(store.put(data), data)
    memory.Host().give_back()
    write = store.spill()
    first, second = write(data[0]), write(data[1])
    assert_same(torch.stack([first(), write(data[2])(), second()]), data[[0, 2, 1]])


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    class Full(io.RawIOBase):
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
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


def test_an_optimizer_with_a_generator_of_its_own_is_not_tried():
    timm = pytest.importorskip("timm.optim.kron")
    optimizer = timm.Kron([nn.Parameter(torch.ones(8, 8))], deterministic=True)
    before = optimizer.rng.getstate()
    assert StateMeter().coming(optimizer, weights_of(optimizer)).is_guess
    assert optimizer.rng.getstate() == before


def test_a_failure_inside_the_optimizers_own_update_is_named(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError("no room")

    model = nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    train = memsave_fx.step(lambda: model(torch.ones(8)).sum(), optimizer=optimizer, budget="1GB")
    monkeypatch.setattr(torch, "_foreach_sqrt", fail)
    with pytest.raises(memsave_fx.MemsaveError, match=r"updated in part.*no room"):
        train()
    assert model.weight.grad is None


def test_state_loads_before_the_model_has_moved():
    optimizer = torch.optim.AdamW(nn.Linear(8, 8).parameters(), lr=0.5)
    saved = torch.optim.AdamW(nn.Linear(8, 8).parameters(), lr=0.25).state_dict()
    train = memsave_fx.step(lambda: 0, optimizer=optimizer, offload="cpu", memory="auto")
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.25 and not train.fitter.memory.limit


def test_a_hook_on_loading_sees_the_state_though_that_is_offloaded(tmp_path):
    def doubled(_, given):
        states = given["state"].items()
        return given | {"state": {n: s | {"exp_avg": 2 * s["exp_avg"]} for n, s in states}}

    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(8)))
    optimizer = torch.optim.AdamW(model.parameters())
    limit = {"budget": "100kB", "strict": False, "offload": str(tmp_path)}
    train = memsave_fx.step(lambda: model(torch.ones(128)).sum(), optimizer=optimizer, **limit)
    optimizer.register_load_state_dict_pre_hook(doubled)
    with pytest.warns(UserWarning, match="memsave"):
        train()
    assert train.fitter.offloads_state()
    expected = 2 * optimizer.state[model[0].weight]["exp_avg"]
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(optimizer.state[model[0].weight]["exp_avg"], expected)


def test_an_optimizer_that_wraps_another_can_be_given_with_offload(tmp_path):
    timm, model = pytest.importorskip("timm.optim"), nn.Linear(4, 4)
    optimizer, before = timm.Lookahead(torch.optim.SGD(model.parameters(), 1)), model.bias.clone()
    settings = {"optimizer": optimizer, "memory": "auto", "offload": str(tmp_path)}
    with pytest.warns(UserWarning, match="Lookahead is not known"):
        memsave_fx.step(lambda: model(torch.ones(4)).sum(), **settings)()
    assert_same(model.bias, before - 1)
