"""Complex tensors and FFTs are swapped and replayed like any other."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx import ops
from tests.helpers import Net, assert_same, image, step_peak
from tests.steps import eagerly, outcome


def spectral(model, x):
    modes = torch.fft.rfft2(x) * model.weight
    return F.gelu(torch.fft.irfft2(modes * modes.abs().tanh(), x.shape[-2:]) + x)


def operator(dtype=torch.complex64):
    weights = (nn.Parameter(torch.randn(32, 17, dtype=dtype)) for _ in range(5))
    model = nn.Sequential(*(Net(spectral, weight=weight) for weight in weights))
    return model, image(16, 4, 32, 32, dtype=dtype.to_real())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_plans_replay_them(way, dtype):
    model, x = operator(dtype)
    lean = way.check(model, x, budget="min")
    assert any("fft" in name for name in way.recomputed)
    assert step_peak(lean, model, x) < 0.55 * step_peak(model, model, x)


def test_the_evicting_tape_replays_them(remade):
    model, x = operator()
    loss = torch.compiler.disable(lambda: model(x.detach()).sum())
    eager, expected = outcome(model, eagerly(model, lambda _: loss()))
    peak, found = outcome(model, memsave_fx.step(loss, budget=eager * 3 // 5))
    assert_same(found, expected)
    assert peak <= eager * 3 // 5 and "_fft_r2c" in remade


def test_a_conjugate_view_is_kept_as_it_is(way):
    body = lambda m, x: ((z := torch.fft.fft(x * m.weight)) * z.sin().conj()).real.tanh()
    model = nn.Sequential(*(Net(body, weight=nn.Parameter(torch.rand(32) / 8)) for _ in range(3)))
    way.check(model, image(512, 32), budget="min")
    assert way.recomputed


def test_a_real_fft_lets_go_of_its_input(way):
    model = Net(lambda _, x: torch.fft.irfft(torch.fft.rfft(x + 1, 48) * 2))
    way.check(nn.Sequential(model, model, model), image(512, 64), swaps={"rfft"})


@pytest.mark.parametrize("name", ["rfft", "rfft2", "rfftn"])
def test_the_ops_have_eagers_first_and_second_derivatives(name):
    def derivatives(transform):
        (first,) = torch.autograd.grad(transform(x * 2).abs().pow(3).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    x = image(3, 6, 7)
    assert_same(derivatives(getattr(ops, name)), derivatives(getattr(torch.fft, name)))
