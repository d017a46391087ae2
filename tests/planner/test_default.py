"""What a step with no budget pays in time for a lower peak."""

import torch
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same


def recurrence(m, x):
    rate = m.rate(x).sigmoid()[..., None]
    kept, added = (rate * m.decay).exp(), rate * x[..., :16].unsqueeze(2)
    state, outputs = 0, []
    for t in range(x.size(1)):
        state = kept[:, t] * state + added[:, t]
        outputs.append((state @ x[:, t, 16:32, None]).squeeze(-1))
    return x + torch.stack(outputs, 1)


def test_time_that_a_respelling_spares_buys_a_lower_peak():
    def layer():
        return Net(recurrence, rate=nn.Linear(64, 64), decay=nn.Parameter(-torch.rand(64, 16)))

    model, x = nn.Sequential(*(layer() for _ in range(4))), torch.randn(12, 16, 64)

    def loss():
        return model(x).square().mean()

    def measure(work):
        model.zero_grad()
        return peak_bytes(work), [weight.grad for weight in model.parameters()]

    train = memsave_fx.step(loss)
    train()
    peak, found = measure(train)
    eager, expected = measure(lambda: loss().backward())
    assert peak < 0.45 * eager
    assert_same(found, expected)
