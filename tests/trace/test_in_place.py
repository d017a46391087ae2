"""A trace runs under a dispatch mode, where torch works out of place. Its peak is a real step's."""

import pytest
import torch
import torch.nn.functional as F

import memsave_fx
from memsave_fx import ops
from memsave_fx.meter import peak_bytes
from memsave_fx.runtime.follower import Follower
from memsave_fx.trace.fake import pretend
from memsave_fx.trace.probe import measure_workspaces
from memsave_fx.trace.recorder import Recorder

SIDE = 256
MATRIX = 4 * SIDE * SIDE  # bytes
SCALARS = 64  # bytes, of the numbers that real kernels wrap in tensors


def rows(count):
    return torch.arange(count)


def total(tensor):
    """A loss whose gradient is a dense tensor that nothing else holds."""
    return (tensor * 2).sum()


class AddsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum(0, keepdim=True).expand(SIDE, SIDE)

    @staticmethod
    def backward(ctx, grad):
        return grad + grad[0, 0].clone()


def fan_in(x, first, second):
    """The gradient from `first` reaches `x` first, and that from `second` is added to it."""
    later = second(x)
    return first(x) + later


def residual(x):
    for _ in range(3):
        x = x + x * 2
    return total(x)


class SendsOneGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, left, right):
        return left.sum() + right.sum()

    @staticmethod
    def backward(ctx, grad):
        shared = grad.expand(SIDE, SIDE) * 1
        return shared, shared


def shared_by_two_branches(x):
    other, early = x.t(), x.max(0)[0].sum()
    return SendsOneGradient.apply(x, other) + early


def attention(x):
    heads = x.view(1, 4, SIDE, -1)
    weights = (heads @ heads.mT).softmax(-1)
    return total(weights @ heads + F.scaled_dot_product_attention(heads, heads, heads))


PROGRAMS = {
    "max": lambda x: x.max(0)[0].sum(),
    "min": lambda x: x.min(1, keepdim=True)[0].sum(),
    "topk": lambda x: x.topk(2)[0].sum(),
    "sort": lambda x: total(x.sort()[0]),
    "median": lambda x: x.median(1)[0].sum(),
    "nanmedian": lambda x: x.nanmedian(1)[0].sum(),
    "mode": lambda x: x.mode(1)[0].sum(),
    "kthvalue": lambda x: x.kthvalue(3)[0].sum(),
    "cummax": lambda x: total(x.cummax(1)[0]),
    "cummin": lambda x: total(x.cummin(1)[0]),
    "gather": lambda x: x.gather(1, rows(SIDE)[:, None]).sum(),
    "index": lambda x: x[rows(4)].sum(),
    "index_select": lambda x: x.index_select(0, rows(4)).sum(),
    "masked_select": lambda x: total(x.masked_select(torch.ones(SIDE, SIDE, dtype=torch.bool))),
    "take": lambda x: x.take(rows(4)).sum(),
    "chamfer": lambda x: x.min(0)[0].mean() + x.min(1)[0].mean(),
    "two gradients": lambda x: fan_in(x, total, total),
    "residual": residual,
    "attention": attention,
    # In the rest, a real step works out of place too.
    "a view as the first gradient": lambda x: fan_in(x, lambda x: total(x.t()), total),
    "an expanded first gradient": lambda x: fan_in(x, torch.sum, total),
    "one gradient for two branches": shared_by_two_branches,
    "one gradient twice": lambda x: SendsOneGradient.apply(x, x),
    "a sum inside a formula": lambda x: total(AddsInBackward.apply(x)),
    "a scatter in another formula": lambda x: total(x.scatter(1, rows(SIDE)[:, None], 1.0)),
}


def peaks(program):
    """The predicted one, and the real one."""
    x = torch.randn(SIDE, SIDE, requires_grad=True)
    with pretend(None, x) as fake:
        trace = Recorder().run(lambda: program(fake))
    assert not trace.stopped
    return measure_workspaces([trace], 2**30)[0].peak, peak_bytes(lambda: program(x).backward())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_predicted_peak_is_the_real_one(name):
    predicted, real = peaks(PROGRAMS[name])
    assert real - SCALARS <= predicted < real + MATRIX / 2


def test_a_step_that_the_tape_follows_is_predicted_out_of_place(monkeypatch):
    x = torch.randn(SIDE, SIDE, requires_grad=True)
    uncaptured = torch.compiler.disable(lambda: x.max(0)[0])
    step = memsave_fx.step(lambda: uncaptured().sum(), budget=10 * MATRIX)
    monkeypatch.setattr(Follower, "_fork_at", lambda *_: None)  # no path is ever known
    monkeypatch.setattr(Follower, "_repeats", lambda *_: False)
    assert memsave_fx.explain(step).peak >= 2 * MATRIX


def test_a_budget_that_eager_meets_is_accepted():
    x = torch.randn(4 * SIDE, 4 * SIDE, requires_grad=True)
    step = memsave_fx.step(lambda: x.max(0)[0].sum(), budget=int(1.2 * x.nbytes))
    step()
    x.grad = None
    assert peak_bytes(step) <= 1.2 * x.nbytes


def test_a_swapped_op_leaves_its_gradient_fit_for_a_sum_in_place():
    x, pool = torch.randn(1, SIDE, SIDE, requires_grad=True), {"kernel_size": 1}
    found, expected = (
        peak_bytes(lambda f=f: torch.autograd.grad(total(x + f(x, **pool)), x))
        for f in (ops.avg_pool2d, F.avg_pool2d)
    )
    assert found <= expected + SCALARS
