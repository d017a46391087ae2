"""Nothing piles up from step to step, even with the garbage collector off."""

import gc
import weakref

import pytest
import torch
from torch import nn

import memsave_fx
from examples.activation import FractionalSELU
from memsave_fx.compat import private
from memsave_fx.meter import peak_bytes
from memsave_fx.trace.probe import _measured, measure_workspaces
from tests.helpers import Net, assert_same, image, trace_of


def swapped_replayed_and_tiled(has_break):
    def body(self, x):
        y = self.blocks(x).flatten(1)
        if has_break:
            torch._dynamo.graph_break()
        return (y[:, :, None] * y[:, None]).tanh().sin().mean()

    block = lambda: (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU(), nn.Dropout())
    blocks = nn.Sequential(*block(), *block(), *block(), nn.MaxPool2d(8))
    return Net(body, blocks=blocks), image(8, 4, 64, 64)


def tensors():
    return sum(type(item) is torch.Tensor for item in gc.get_objects())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("count", [10, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("way", "has_break"),
    [("rewrite", False), ("backend", False), ("backend", True)],
    indirect=["way"],
)
def test_memory_stays_flat(way, has_break, count, loops, no_collector):
    model, x = swapped_replayed_and_tiled(has_break)
    lean = way(model, x, budget="min")

    def steps(count):
        for _ in range(count):
            lean(x).backward()
            lean(x)  # whose backward never comes
            del way.graphs[:-2], loops[1:]

    steps(3)
    assert way.recomputed and loops
    one = peak_bytes(lambda: steps(1))
    assert peak_bytes(lambda: steps(4)) < one + 1024
    before = tensors()
    steps(count)
    assert tensors() == before


def test_planning_lets_go_of_what_it_probes_with(no_collector):
    model = nn.Sequential(nn.Conv2d(3, 7, 5), nn.SiLU(), nn.Conv2d(7, 9, 3), nn.SiLU())
    x, before, probed = image(5, 3, 61, 59), tensors(), len(_measured)
    memsave_fx.rewrite(model, (x,), budget="min")
    assert len(_measured) > probed
    assert tensors() == before


def test_module_that_is_traced_at_each_call_leaves_no_tensors(rewrite, loops, no_collector):
    model = nn.Sequential(nn.Conv2d(8, 8, 1), FractionalSELU(branches=True), nn.Conv2d(8, 1, 1))
    x = image(16, 8, 96, 96)
    lean, counts = rewrite(model, x), []
    for _ in range(4):
        lean(x).sum().backward()
        counts.append(tensors())
    assert len(loops) == 4
    assert counts[1] == counts[3]


def test_analysis_that_stops_lets_go_of_the_model():
    model = Net(lambda self, x: self.conv(x).sin().view(7), conv=nn.Conv2d(3, 4, 1))
    weight = weakref.ref(model.conv.weight)
    assert trace_of(model, image()).stopped
    del model
    gc.collect()
    assert weight() is None


def leave_garbage():
    cycle = [torch.empty(2**22, dtype=torch.uint8)]
    cycle.append(cycle)


def test_older_garbage_does_not_lower_a_peak(no_collector):
    def work():
        gc.collect()
        torch.empty(2**20, dtype=torch.uint8)

    peak_bytes(leave_garbage)  # the profiler sees only those blocks go that it saw come
    assert peak_bytes(work) == 2**20


def test_garbage_is_not_taken_for_workspace(monkeypatch):
    def busy_with_python(run, on_gpu):
        peak_bytes(leave_garbage)
        return allocations(lambda: ([[] for _ in range(10**4)], run()), on_gpu)

    allocations, x = private.allocations, image(3, 5, 67, 71)
    step = trace_of(lambda x: x.cumsum(1), x)
    with monkeypatch.context() as patch:
        patch.setattr(private, "allocations", busy_with_python)
        probed = len(_measured)
        (step,) = measure_workspaces([step], 2**30)
    assert len(_measured) > probed
    assert max(kernel.workspace for kernel in step.kernels) < 2**20


class Spike(torch.autograd.Function):
    """Saves an input and its own output, and stores a tensor and a number on `ctx`."""

    @staticmethod
    def forward(ctx, x, width):
        output = x.tanh()
        ctx.save_for_backward(x, output)
        ctx.sign, ctx.width = x.sign(), width
        return output

    @staticmethod
    def backward(ctx, grad):
        x, output = ctx.saved_tensors
        return grad * (x.abs() < ctx.width) * output * ctx.sign, None


def test_users_autograd_function_in_a_stateful_cell(way, no_collector):
    def cell(self, state):
        spike = Spike.apply((level := self.layer(state)) - 0.3, 1.0)
        return self.layer(spike).square().mean(), level * (1 - spike)

    def steps(run, count):
        model.zero_grad()
        for _ in range(count):
            total, state = 0, x
            for _ in range(3):
                loss, state = run(state)
                total = total + loss
            total.backward()
        return model.layer.weight.grad

    model, x = Net(cell, layer=nn.Linear(64, 64)), torch.randn(256, 64)
    lean = way(model, x)
    assert_same(steps(lean, 2), steps(model, 2))
    before = tensors()
    steps(lean, 5)
    assert way.graphs
    assert tensors() == before
