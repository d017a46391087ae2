"""A replay that makes other values raises an error, and one that only rounds otherwise does not."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from memsave_fx import MemsaveError
from memsave_fx.devices import checks, draws
from memsave_fx.runtime import replay, tape
from tests.helpers import Net, assert_same, image, step
from tests.runtime.test_surroundings import (
    LEANEST,
    after_writing,
    in_place,
    linear,
    norm,
    scaled_by_noise,
    stack,
)

CAUGHT = r"The {}.* at .*test_\w+\.py:\d+ gave other values.*discard"


def test_catches_a_replay_that_stops_before_its_noise_is_filled(way, monkeypatch):
    def stopping_early(self, call, inputs, stop):
        prepare(self, call, inputs, 1 if "rrelu" in call.taped.subject else stop)

    prepare = replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", stopping_early)
    body = lambda m, x: sum(torch.rrelu(x * n, training=True).sum() for n in range(1, 7))
    model, x = Net(body), image(1024, 32)
    loss = way(model, x, **LEANEST)(x)
    with pytest.raises(MemsaveError, match=CAUGHT.format("rrelu")), UnsetAsNan():
        loss.backward()


class UnsetAsNan(TorchDispatchMode):
    """Or the allocator might hand back the very block that held the right noise."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.fill_(torch.nan) if func is torch.ops.aten.empty_like.default else result


def test_catches_a_weight_that_was_not_copied(way, monkeypatch):
    monkeypatch.setattr(tape.Tape, "copy", lambda self, tensor: tensor)
    with pytest.raises(MemsaveError, match=CAUGHT.format("(layer_norm|silu)")):
        after_writing(way, *stack(linear, norm, nn.SiLU), in_place)


def test_catches_numbers_that_another_thread_took(way, monkeypatch):
    def from_the_shared_generator(self, start):
        torch.set_rng_state(start)
        torch.rand(3, 32, 32)  # the other thread's turn
        return self._run(None)

    w = torch.ones(256, 256, requires_grad=True)
    loss = way(Net(scaled_by_noise), w, **LEANEST)(w).sum()
    monkeypatch.setattr(draws._Kernel, "draw_from", from_the_shared_generator)
    with pytest.raises(MemsaveError, match=CAUGHT.format(r"\w+")):
        loss.backward()


class Jitter(TorchDispatchMode):
    """Stands for kernels that add in no fixed order."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.addmm.default:
            result.mul_(1 + self.size * torch.randn_like(result))
        return result


@pytest.mark.parametrize(
    ("dtype", "size", "is_caught"),
    [(torch.float32, 1e-6, False), (torch.bfloat16, 4e-3, False), (torch.float32, 0.05, True)],
)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_allows_for_rounding_only_where_kernels_vary(
    rewrite, monkeypatch, dtype, size, is_caught, is_deterministic
):
    if not is_deterministic:
        monkeypatch.setattr(checks, "is_deterministic", lambda _: False)
    is_caught |= is_deterministic
    model, x = stack(linear, nn.ReLU, norm)
    model, x = model.to(dtype), x.to(dtype)
    loss = rewrite(model, x, **LEANEST)(x).sum()
    with pytest.raises(MemsaveError) if is_caught else contextlib.nullcontext(), Jitter(size):
        loss.backward()
    assert rewrite.replays("linear")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_allows_for_nan_and_inf(rewrite, monkeypatch, value):
    monkeypatch.setattr(checks, "is_deterministic", lambda _: False)
    model, x = stack(linear, norm, nn.SiLU)
    x.detach()[::2] = value
    loss = rewrite.check(model, x, **LEANEST)(x).sum()
    with Jitter(1e-6):
        loss.backward()
    assert x.grad[::2].isnan().all() and x.grad[1::2].isfinite().all()


def test_memory_that_nobody_set_is_not_compared(rewrite, replay_everything):
    def body(_, x):
        cache = x.new_empty(2048, 32)
        cache[:1024] = x
        return cache[:1024].sin()

    model, x = stack(linear, partial(Net, body), lambda: nn.RReLU().eval())
    eager = copy.deepcopy(model)
    expected = step(eager, eager, [x])["gradients"]
    loss = rewrite(model, x, **LEANEST)
    assert_same(step(loss, model, [x])["gradients"], expected)
    assert rewrite.replays("new_empty") and rewrite.replays("rrelu")


def test_saved_tensor_read_outside_backward_is_checked_at_once(rewrite, replay_everything):
    model, x = stack(linear, partial(Net, lambda _, x: x.sin()))
    output = rewrite(model, x, **LEANEST)(x)
    assert_same(output.grad_fn._saved_self.sin(), output)
    with pytest.raises(MemsaveError, match="gave other values"), Jitter(0.5):
        _ = output.grad_fn._saved_self


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (64, 64), (3, 32, 32, 32)])
def test_sample_is_small_and_spread_over_every_dimension(shape):
    places = torch.arange(torch.Size(shape).numel()).view(shape)
    for view in (places, places.transpose(0, -1), places[..., 1:] if shape else places):
        sample = checks.sample(view)
        assert set(sample.tolist()) <= set(view.flatten().tolist())
        assert min(view.numel(), 4) <= len(set(sample.tolist())) <= 64
    indices = torch.unravel_index(checks.sample(places), shape) if places.numel() > 1 else ()
    assert all(len(set(index.tolist())) > 1 for index in indices)


@pytest.mark.parametrize("budget", [None, "min"])
def test_an_input_in_a_numpy_array_may_be_written_before_backward(way, budget):
    """The input is too large to be copied as a matter of course."""

    def gradients(wrap):
        torch.manual_seed(0)
        board = torch.randn(1024, 32).numpy().copy()
        model = nn.Sequential(nn.Tanh(), nn.SiLU(), stack(linear, norm, nn.SiLU)[0])
        loss = wrap(model, x := torch.from_numpy(board))(x).square().sum()
        board[5, 7] = 9
        return torch.autograd.grad(loss, [*model.parameters()])

    found = gradients(partial(way, budget=budget, skip="tile"))
    assert_same(found, gradients(lambda model, _: model))
    assert way.recomputed


def test_a_followed_step_checks_every_element_of_a_replay(evict_everything):
    class Flipping(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.ops.aten.addmm.default:
                result[0, 1] = result[0, 1].nextafter(result[0, 0])
            return result

    model, x = stack(linear, nn.SiLU)
    loss = evict_everything(model, budget="min")(x).sum()
    with pytest.raises(MemsaveError, match="gave other values"), Flipping():
        loss.backward()
