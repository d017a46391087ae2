"""Frozen weights that stream."""

import copy
import ctypes
import errno
import os

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

import memsave_fx
from memsave_fx.devices import pages
from memsave_fx.machine import hosted, offload, streaming
from memsave_fx.machine.offload import OffloadStore
from tests.helpers import assert_same
from tests.machine.test_memory import HELD, machine  # noqa: F401

pytestmark = [
    pytest.mark.skipif(not pages.has_pagemap(), reason="asks Linux about pages"),
    pytest.mark.usefixtures("machine"),
]
WIDTH, DEPTH = 1024, 16
LAYER = 4 * WIDTH**2
TIGHT = HELD + 4 * LAYER  # a window, and a little for the step


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(DEPTH, WIDTH))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(DEPTH))
        self.layers.requires_grad_(False)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = x + layer(x * self.scale[index]).tanh()
        return x


def mapped(folder):
    safetensors.torch.save_file(Adapted().state_dict(), path := folder / "weights")
    model = Adapted()
    model.load_state_dict(safetensors.torch.load_file(path), assign=True)
    return model, path


def in_memory(model):
    twin = Adapted()
    twin.load_state_dict(model.state_dict())
    return twin


def resident(folder):
    """By the kernel's own count."""
    return sum(m.rss for m in psutil.Process().memory_maps() if m.path.startswith(str(folder)))


@pytest.fixture
def gauged(tmp_path, monkeypatch):
    """What was resident of the files in `tmp_path`, before some of the kernels."""
    found, fetch = [], streaming.WeightStream._fetch

    def gauging(self, keys):
        found.append(resident(tmp_path) if len(found) % 5 == 0 else 0)
        fetch(self, keys)

    monkeypatch.setattr(streaming.WeightStream, "_fetch", gauging)
    return found


def trainer(name, model, x, **options):
    if name == "step":
        return memsave_fx.step(lambda: model(x).sum(), **options)
    if name == "followed":
        return memsave_fx.step(torch.compiler.disable(lambda: model(x).sum()), **options)
    if name == "rewrite":
        lean = memsave_fx.rewrite(model, (x,), **options)
    else:
        lean = torch.compile(model, backend="memsave", options=options)
    return lambda: lean(x).sum().backward()


@pytest.mark.parametrize("name", ["step", "followed", "backend", "rewrite"])
def test_mapped_weights_are_read_from_their_file(name, tmp_path, gauged):
    (model, path), x = mapped(tmp_path), torch.randn(4, WIDTH)
    eager, stored = in_memory(model), path.read_bytes()
    addresses = [layer.weight.data_ptr() for layer in model.layers]
    train = trainer(name, model, x, memory=TIGHT, offload=tmp_path / "store")
    for _ in range(2):
        train(), eager(x).sum().backward()
    assert len(gauged) >= 4 * DEPTH  # forward and backward, twice
    assert 0 < max(gauged) <= 3 * LAYER
    assert_same(model.scale.grad, eager.scale.grad)
    assert addresses == [layer.weight.data_ptr() for layer in model.layers]
    assert path.read_bytes() == stored


def test_other_weights_move_to_the_store_and_are_still_seen(tmp_path, gauged):
    model, x = Adapted(), torch.randn(4, WIDTH)
    eager = copy.deepcopy(model)
    train = trainer("step", model, x, memory=TIGHT, offload=tmp_path)
    train(), eager(x).sum().backward()
    assert 0 < max(gauged) <= 3 * LAYER
    assert resident(tmp_path) < LAYER
    assert_same(model.scale.grad, eager.scale.grad)
    assert not os.listdir(tmp_path)
    if not (child := os.fork()):
        ctypes.memset(model.layers[0].weight.data_ptr(), 0, LAYER)
        os._exit(0)
    os.waitpid(child, 0)
    gauged.clear()
    with torch.no_grad():
        assert_same(train(), eager(x).sum())
    assert 0 < max(gauged) <= 3 * LAYER
    safetensors.torch.save_file(model.state_dict(), tmp_path / "saved")
    assert_same(safetensors.torch.load_file(tmp_path / "saved"), dict(eager.state_dict()))


@pytest.mark.parametrize("is_mapped", [True, False])
def test_what_is_written_to_a_frozen_weight_stays(is_mapped, tmp_path):
    model, x = mapped(tmp_path)[0] if is_mapped else Adapted(), torch.randn(4, WIDTH)
    eager = in_memory(model)
    train = trainer("step", model, x, memory=TIGHT, offload=tmp_path)
    for _ in range(3):
        train(), eager(x).sum().backward()
        for each in model, eager:
            each.layers[3].weight.data[100:700:7] += 0.01
    assert train.fitter.residency.is_streamed
    assert_same((model.scale.grad, model.state_dict()), (eager.scale.grad, eager.state_dict()))


def test_a_weight_that_something_else_can_see_is_not_moved(tmp_path):
    model, x = Adapted(), torch.randn(4, WIDTH)
    view, array = model.layers[0].weight[5], model.layers[1].weight.numpy()
    trainer("step", model, x, memory=TIGHT, offload=tmp_path)()
    view.zero_(), array.fill(0)
    assert not model.layers[0].weight[5].any() and not model.layers[1].weight.any()
    assert pages.MappedFiles().has(model.layers[2].weight.untyped_storage())


def test_weights_stay_where_there_is_room(tmp_path, gauged):
    model, x = Adapted(), torch.randn(4, WIDTH)
    trainer("step", model, x, memory=HELD + DEPTH * LAYER, offload=tmp_path)()
    assert not gauged and not resident(tmp_path)


def test_mapped_weights_count_before_they_are_read(tmp_path):
    model, x = mapped(tmp_path)[0], torch.randn(4, WIDTH)
    with pytest.raises(memsave_fx.BudgetError, match=r"mapped weights.*`offload`") as refusal:
        trainer("step", model, x, memory=TIGHT)()
    assert refusal.value.minimum > HELD + (DEPTH - 2) * LAYER


def test_a_full_disk_loses_no_weight(tmp_path, monkeypatch):
    model, x, write, room = Adapted(), torch.randn(4, WIDTH), offload._write, iter(range(3))
    eager = copy.deepcopy(model)

    def nearly_full(file, data):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(file, data)

    train = trainer("step", model, x, memory=TIGHT, offload=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(memsave_fx.MemsaveError, match="No space"):
        patch.setattr(offload, "_write", nearly_full)
        train()
    assert_same(model.state_dict(), eager.state_dict())
    train(), eager(x).sum().backward()
    assert_same(model.scale.grad, eager.scale.grad)


def nf4(model):
    import bitsandbytes as bnb

    for index, layer in enumerate(model.layers):
        model.layers[index] = bnb.nn.LinearNF4(WIDTH, WIDTH, bias=False)
        model.layers[index].load_state_dict(layer.state_dict())
    return model.to("cpu")


def int8(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    return model


@pytest.mark.parametrize("quantised", [pytest.param(nf4, marks=pytest.mark.slow), int8])
def test_quantised_weights_stream(quantised, tmp_path, gauged, monkeypatch):
    monkeypatch.setattr("memsave_fx.machine.residency._ROOM_TO_STAY", 100)
    model, x = Adapted(), torch.randn(4, WIDTH)
    model, eager = quantised(copy.deepcopy(model)), quantised(model)
    trainer("step", model, x, memory=HELD + 20 * LAYER, offload=tmp_path)()
    eager(x).sum().backward()
    assert len(gauged) >= DEPTH
    assert resident(tmp_path) < LAYER
    assert_same(model.scale.grad, eager.scale.grad)


def test_a_hosted_weight_takes_new_data(tmp_path):
    """On a CPU, as the stand-in device allows no `data =` at all."""
    layer, x = nn.Linear(8, 8, bias=False).requires_grad_(False), torch.randn(2, 8)
    hosted.host({layer.weight: [layer]}, torch.device("cpu"), OffloadStore(str(tmp_path)))
    layer.weight.data = new = torch.randn(8, 8)
    assert type(layer.weight) is hosted.Hosted
    assert_same((layer(x), layer.state_dict()["weight"]), (x @ new.T, new))
    assert_same(layer.double()(x.double()), x.double() @ new.double().T)


def test_no_page_is_released_that_holds_part_of_another_tensor(tmp_path, monkeypatch):
    model, released = mapped(tmp_path)[0], []
    neighbour = pages.Span.of(model.layers[5].weight.requires_grad_().untyped_storage())
    monkeypatch.setattr(pages.Span, "release", lambda span: released.append(span))
    streaming.WeightStream().take(w for w in model.parameters() if not w.requires_grad)
    assert len(released) == DEPTH - 1
    assert not any(span.within(neighbour).nbytes for span in released)
