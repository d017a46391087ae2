"""The main properties on a device whose backward has a thread of its own, as a GPU's has.

The device cannot be taken away again, so `test_second_device.py` runs this file in a new process.
"""

from tests.devices import second_device  # isort: skip

import contextlib
import copy
import faulthandler
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._prims_common import suggest_memory_format

import memsave_fx
from memsave_fx.compat import modes, private
from memsave_fx.devices import checks, copies, memory
from memsave_fx.machine.hosted import Hosted
from memsave_fx.machine.order import Gradients, Order
from memsave_fx.ops import dropout, shortcuts
from memsave_fx.trace import saves
from tests import models
from tests.devices.test_checks import Jitter
from tests.helpers import Net, assert_same, image, step
from tests.machine import test_optimizer as updates
from tests.runtime.test_surroundings import (
    AMBIENT,
    assert_near,
    backward_under,
    linear,
    norm,
    stack,
)
from tests.ways.test_random_graphs import C, RandomNet, eager_step, programs, seeded

SIM = second_device.SIM


def on_sim(model, x):
    return model.to(SIM), x.detach().to(SIM).requires_grad_()


@pytest.fixture(autouse=True)
def ends_a_deadlock():
    faulthandler.dump_traceback_later(200, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()


def test_backward_has_a_thread_of_its_own():
    threads = []
    modes.on_autograd_thread(lambda: threads.append(threading.get_ident()), SIM)
    assert len(threads) == 1
    assert threads != [threading.get_ident()]


@pytest.mark.parametrize("backward", [None, False])
def test_evicting_tape_gives_eagers_gradients(remade, backward):
    model, x = on_sim(*models.chain(nn.Dropout, depth=6))
    eager, loss = copy.deepcopy(model), torch.compiler.disable(lambda x: model(x).sum())
    torch.manual_seed(1)
    eager(x).sum().backward()
    torch.manual_seed(1)
    result = memsave_fx.step(loss, budget="min", backward=backward)(x)
    if backward is False:
        result.backward()
    assert {"convolution", "native_dropout"} <= set(remade)
    assert_same(*([p.grad.cpu() for p in m.parameters()] for m in (model, eager)))


def test_random_graphs_give_eagers_results(way):
    replayed = []

    @seeded(5 if way.name == "backend" else 15)
    @given(programs, programs, st.sampled_from(["min", None]))
    def check(first, second, budget):
        torch.compiler.reset()
        way.graphs.clear()
        model, x = on_sim(RandomNet(first + second), image(4, C, 18, 18))
        expected = eager_step(copy.deepcopy(model), x)
        assert_same(step(way(model, x, budget=budget), model, [x]), expected)
        replayed.append(bool(way.recomputed))

    check()
    assert sum(replayed) > len(replayed) / 4


def test_graph_breaks_share_a_budget(backend):
    body = lambda m, x: m.second((m.first(x), torch._dynamo.graph_break())[0])
    (first, x), (second, _) = models.chain(depth=4), models.chain(depth=4)
    backend.check(*on_sim(Net(body, first=first[:-1], second=second), x), budget="70%")
    assert backend.recomputed


def pairwise():
    body = lambda m, x: (x[:, None] - m.centres).tanh().square().sum(-1)
    model = Net(body, centres=nn.Parameter(torch.randn(256, 64)))
    return on_sim(model.double(), torch.randn(512, 64).double())


def test_tiles_give_eagers_results(rewrite, loops):
    model, x = pairwise()
    lean = rewrite(model, x)
    for name in ("no_grad", "inference_mode"):
        assert_near(*(backward_under(run, model, x, AMBIENT[name]) for run in (lean, model)))
    assert loops


def test_planning_tiles_for_inductor_does_not_hang():
    model, x = pairwise()
    assert "tiled" in memsave_fx.rewrite(model, (x,), compiler="inductor").code


def test_checks_wait_for_the_device_once(rewrite, monkeypatch):
    model, x = on_sim(*models.chain())
    loss, waits, to_host = rewrite(model, x, budget="min")(x).sum(), [], checks._to_host
    monkeypatch.setattr(checks, "_to_host", lambda given: waits.append(given) or to_host(given))
    loss.backward()
    assert [whole.device for whole in waits] == [SIM]


def test_failed_check_comes_out_of_backward(rewrite):
    model, x = on_sim(*stack(linear, norm, nn.SiLU))
    loss = rewrite(model, x, budget="min")(x).sum()
    for weight in model.parameters():
        weight.data.mul_(2)
    with pytest.raises(memsave_fx.MemsaveError, match="gradients of this step are wrong"):
        loss.backward()


@pytest.mark.parametrize("size", [1e-6, 0.05])
def test_checks_allow_for_rounding_and_no_more(rewrite, size):
    model, x = on_sim(*stack(linear, nn.ReLU, norm))
    loss = rewrite(model, x, budget="min")(x).sum()
    caught = pytest.raises(memsave_fx.MemsaveError, match="gave other values")
    with caught if size > 1e-3 else contextlib.nullcontext(), Jitter(size):
        loss.backward()
    assert rewrite.replays("linear")


@pytest.fixture
def dropout_as_on_cuda(monkeypatch):
    """Kernels that lay out and round as CUDA's do, and our op's branch for them."""

    def forward(x, p, train):
        mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
        return torch.empty_like(x).copy_(x * mask * (1 / torch.tensor(1 - p).item())), mask

    def backward(grad, mask, scale):
        result = torch.empty_like(grad, memory_format=suggest_memory_format(grad))
        return result.copy_(grad * mask * scale)

    fused = lambda x, p, *_: dropout._FusedDropout.apply(x, p)
    monkeypatch.setattr(dropout, "F", SimpleNamespace(dropout=fused))
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl("native_dropout", forward, "PrivateUse1", allow_override=True)
        library.impl("native_dropout_backward", backward, "PrivateUse1", allow_override=True)
        yield


def test_replay_of_a_fused_dropout_has_its_layout_and_bits(dropout_as_on_cuda):
    x = torch.randn(4, 8, 16).to(SIM).requires_grad_().transpose(1, 2)
    for p in (n / 100 for n in range(1, 100)):
        output = dropout.dropout_bitmask(x, p)
        again = shortcuts.dropout_again(output.grad_fn.saved_tensors, x.detach(), p)
        assert_same(again, output)
        assert again.stride() == output.stride() == x.stride()


def test_fused_dropout_of_a_transposed_tensor_is_replayed(rewrite, dropout_as_on_cuda):
    body = lambda m, x: F.dropout(m.layer(x).tanh().transpose(1, 2), 0.3).sin()
    layers = (Net(body, layer=nn.Linear(64, 64)) for _ in range(4))
    model, x = on_sim(nn.Sequential(*layers), image(16, 64, 64))
    lean, unplanned = rewrite(model, x), rewrite(model, x, only="dropout")
    assert_same(step(lean, model, [x]), step(unplanned, model, [x]))
    assert rewrite.replays("dropout")


def test_autocast_of_any_device_is_a_setting():
    before = modes.settings()
    with modes.restored():
        torch.set_autocast_enabled("sim", True)
        assert modes.is_any_autocast()
        assert modes.settings() != before
    assert modes.settings() == before


@pytest.fixture
def late_copies(monkeypatch):
    """As on a side stream, a copy's target holds nonsense until it is waited for."""
    made = []

    class Late:
        def __init__(self, source, target):
            self.source, self.target = source, target.fill_(torch.nan)
            made.append(target.device.type)

        def wait(self):
            self.target.copy_(self.source)

    monkeypatch.setattr(copies, "Copy", Late)
    return made


@pytest.mark.parametrize(("accumulate", "clip"), [(1, None), (3, None), (2, 0.1)])
def test_sums_and_state_go_to_the_host_and_are_fetched_ahead(accumulate, clip, late_copies):
    model, data = updates.network(device=SIM), updates.batches(3 * accumulate, SIM)
    eager = copy.deepcopy(model)
    theirs, ours = (updates.optimizer_for(m, updates.ADAMW) for m in (eager, model))
    updates.ordinary(eager, theirs, data, accumulate, clip)
    loss = torch.compiler.disable(lambda x: model(x).square().sum())
    settings = {"accumulate": accumulate, "clip": clip, "offload": "cpu", "budget": "1MB"}
    train = memsave_fx.step(loss, optimizer=ours, **settings)
    train.fitter.updater.order = Order(
        Gradients.OFFLOADED if accumulate > 1 else Gradients.USED, True
    )
    for x in data:
        train(x)
    assert_same(*(updates.state_of(m.cpu(), o) for m, o in ((model, ours), (eager, theirs))))
    assert set(late_copies) == {"cpu", SIM.type}


def test_a_sum_on_the_host_is_still_the_gradient():
    def run(through_memsave):
        torch.manual_seed(0)
        model = updates.network(device=SIM)
        optimizer = updates.optimizer_for(model, updates.ADAMW)
        loss = torch.compiler.disable(lambda x: model(x).square().sum())
        train = memsave_fx.step(
            loss, optimizer=optimizer, accumulate=3, offload="cpu", budget="1MB"
        )
        train.fitter.updater.order = Order(Gradients.OFFLOADED)
        halve = lambda: model.layers[2].weight.grad.mul_(0.5)
        for x, between in zip(
            updates.batches(3, SIM), (optimizer.zero_grad, halve, int), strict=True
        ):
            train(x) if through_memsave else (loss(x) / 3).backward()
            between()
        optimizer.step()
        return updates.state_of(model.cpu(), optimizer)

    assert_same(run(True), run(False))


@pytest.mark.parametrize("hold", [lambda grad: grad, lambda grad: grad[1]], ids=["whole", "view"])
@pytest.mark.parametrize("first", [Gradients.KEPT, Gradients.OFFLOADED])
def test_a_gradient_that_the_user_holds_goes_on_growing(first, hold):
    def run(through_memsave):
        torch.manual_seed(0)
        model, held = updates.network(device=SIM), None
        optimizer = updates.optimizer_for(model, updates.ADAMW)
        loss = torch.compiler.disable(lambda x: model(x).square().sum())
        train = memsave_fx.step(
            loss, optimizer=optimizer, accumulate=4, offload="cpu", budget="1MB"
        )
        train.fitter.updater.order = Order(first)
        for x in updates.batches(3, SIM):
            train(x) if through_memsave else (loss(x) / 4).backward()
            held = hold(model.layers[2].weight.grad) if held is None else held
            train.fitter.updater.order = Order(Gradients.OFFLOADED)
        others = (w for w in model.parameters() if w is not model.layers[2].weight)
        assert any(map(train.fitter.updater._sums.holds, others)) == through_memsave
        return held.cpu()

    assert_same(run(True), run(False))


@pytest.fixture
def card(monkeypatch):
    """The device has an allocator's statistics, as an XPU has. Gives the caps that were set."""
    caps = []
    statistics = dict.fromkeys(
        ("memory_allocated", "memory_reserved", "max_memory_reserved"), lambda _: 0
    )
    statistics |= {
        "mem_get_info": lambda _: (2**40, 2**40),
        "empty_cache": int,
        "get_per_process_memory_fraction": lambda _: 1.0,
        "set_per_process_memory_fraction": lambda share, _: caps.append(share),
    }
    for name, function in statistics.items():
        monkeypatch.setattr(torch.sim, name, function, raising=False)
    yield caps
    memory.memory_of.cache_clear()


def test_memory_bounds_the_device_and_not_the_host(card):
    model, x = on_sim(nn.Linear(8, 8), torch.ones(8))
    memsave_fx.step(lambda: model(x).sum(), memory="256GiB")()
    assert card == [0.25, 1.0]


def test_memory_is_refused_for_a_device_that_cannot_be_measured():
    model, x = on_sim(nn.Linear(8, 8), torch.ones(8))
    train = memsave_fx.step(lambda: model(x).sum(), memory="auto")
    for _ in range(2):
        with pytest.raises(memsave_fx.MemsaveError, match=r"cannot bound the device sim.*`budget`"):
            train()
    assert model.weight.grad is None


@pytest.mark.parametrize("has_trained", [False, True])
def test_state_that_is_loaded_stays_off_the_device(has_trained):
    model, data = updates.network(device=SIM), updates.batches(4, SIM)
    eager = copy.deepcopy(model)
    theirs, ours = (updates.optimizer_for(m, updates.ADAMW) for m in (eager, model))
    loss = torch.compiler.disable(lambda x: model(x).square().sum())
    train = memsave_fx.step(loss, optimizer=ours, offload="cpu", budget="1MB")
    train.fitter.updater.order = Order(Gradients.USED, True)
    updates.ordinary(eager, theirs, data[:2], 1, None)
    if has_trained:
        train(data[3])
    model.load_state_dict(eager.state_dict())
    ours.load_state_dict(theirs.state_dict())
    large = [t for state in ours.state.values() for t in state.values() if t.nbytes > 4096]
    assert large and all(tensor.is_cpu for tensor in large)
    updates.ordinary(eager, theirs, data[2:], 1, None)
    train(data[2]), train(data[3])
    assert_same(*(updates.state_of(m.cpu(), o) for m, o in ((model, ours), (eager, theirs))))


def test_activations_go_to_the_host(remade):
    model, x = on_sim(*models.chain(nn.Dropout, depth=6))
    eager, loss = copy.deepcopy(model), torch.compiler.disable(lambda x: model(x).sum())
    torch.manual_seed(1)
    eager(x).sum().backward()
    torch.manual_seed(1)
    memsave_fx.step(loss, budget="min", offload="cpu", exclude="*")(x)
    assert set(remade) == {"fetch from the offload store"}
    assert_same(*([p.grad.cpu() for p in m.parameters()] for m in (model, eager)))


@pytest.mark.parametrize("is_on_host", [False, True])
def test_frozen_weights_stream_from_the_host(is_on_host, tmp_path, monkeypatch, card):
    monkeypatch.setattr("memsave_fx.machine.residency._ROOM_TO_STAY", 2**30)
    layers = (layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.LayerNorm(256)))
    model = nn.Sequential(*layers)
    for layer in model[::2]:
        layer.weight.requires_grad_(False)
    eager, x = on_sim(copy.deepcopy(model), torch.randn(8, 256))
    train = memsave_fx.step(lambda: model(x).square().sum(), memory="1TiB", offload="cpu")
    if is_on_host:
        train.fitter.prepare(SIM, model.parameters())
    frozen = [layer.weight for layer in model.to(SIM)[::2]]
    on_host = lambda tensors: [t.cpu() for t in tensors if t is not None]
    for _ in range(3):
        train(), eager(x).square().sum().backward()
        for each in model, eager:
            each[0].weight.data[5:9] += 1
            each.state_dict()["2.weight"].mul_(2)
            each[4].weight.data.view(torch.int32)[7].zero_()
    assert all(type(weight) is Hosted and weight.device == SIM for weight in frozen)
    assert_same(*(on_host(w.grad for w in m.parameters()) for m in (model, eager)))
    saved = [t for node in saves.walk([model(x).grad_fn]) for *_, t in private.saved_by(node)]
    assert {type(t) for t in saved if t.shape == (256, 256)} == {Hosted}
    with torch.inference_mode():
        assert_same(*on_host(m(x) for m in (model, eager)))
    assert_same(*on_host(m(x) for m in (copy.deepcopy(model), eager)))
    torch.save({"state": model.state_dict()["0.weight"], "weight": frozen[0]}, tmp_path / "saved")
    assert_same([*torch.load(tmp_path / "saved").values()], on_host([eager[0].weight] * 2))
    model.load_state_dict({name: 0 * t for name, t in eager.state_dict().items()})
    assert not any(weight.cpu().any() for weight in frozen)
