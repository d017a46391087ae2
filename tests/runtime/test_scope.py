"""What the backend does about the parts of a step that are not its one graph."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from memsave_fx.meter import peak_bytes
from tests.helpers import Net, assert_same, step, step_peak
from tests.steps import eagerly, mlp, outcome


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if "memsave" in str(warning.message)]


def test_several_calls_share_one_budget(backend):
    model, chunks = mlp(10), torch.randn(6, 512, 64)
    loss = lambda run: sum(run(chunk).square().mean() for chunk in chunks)
    most, expected = outcome(model, eagerly(model, loss))
    run = eagerly(backend(model, budget=most // 2), loss)
    (warning,) = warnings_of(run)
    assert "called again before backward" in warning
    peaks = []
    for _ in range(2):
        peak, found = outcome(model, run)
        assert_same(found, expected)
        peaks.append(peak)
    assert peaks[0] < peaks[1] <= most // 2


def test_a_call_whose_output_is_dropped_is_not_waited_for(backend):
    model, x = mlp(10), torch.randn(512, 64)
    lean = backend(model, budget="80%")
    lean(x)
    (loss := lean(x).sum()).backward()
    lean(x).sum().backward()
    assert loss.requires_grad and len(set(backend.graphs)) == 1


def test_a_budget_that_eager_meets_is_not_refused(way):
    model, x = nn.Sequential(mlp(1), nn.Linear(64, 2000)), torch.randn(256, 64)
    loss = lambda run: run(x).log_softmax(-1)[:, 0].sum()
    budget, _ = outcome(model, eagerly(model, loss))
    with pytest.warns(UserWarning, match="if the loss outside the model takes"):
        assert outcome(model, eagerly(way(model, x, budget=budget), loss))[0] <= budget


def test_a_large_loss_is_warned_of_once(backend):
    model, x = nn.Sequential(mlp(1), nn.Linear(64, 2000)), torch.randn(256, 64)
    lean, labels = backend(model), torch.randint(2000, (256,))
    work = lambda: [F.cross_entropy(lean(x), labels).backward() for _ in range(3)]
    (warning,) = warnings_of(work)
    line = work.__code__.co_firstlineno
    assert re.search(rf"about 2\.0 MiB.*{__file__}:{line} .*memsave_fx\.step\(", warning, re.DOTALL)


def test_a_layer_that_is_not_captured_is_warned_of(backend):
    def body(model, x):
        h = model.first(x)
        return model.last(model.lstm(h)[0]).sum()

    lean = backend(Net(body, first=mlp(1), lstm=nn.LSTM(64, 64), last=mlp(1)))
    (warning,) = warnings_of(lambda: lean(torch.randn(64, 16, 64)).backward())
    assert f"{__file__}:{body.__code__.co_firstlineno + 2} " in warning


def test_a_small_loss_is_not_warned_of(backend):
    lean, x = backend(mlp(12)), torch.randn(8192, 64)
    assert not warnings_of(lambda: F.cross_entropy(lean(x), x.argmax(1)).backward())


def gamma(z):
    return gamma(z + 1) / z if z < 1.5 else z.lgamma().exp()


class Series(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.tensor(0.3))

    def forward(self, x):
        total = x * self.order
        for k in range(4):
            total = total + (x - k).tanh() * x.sin() / gamma(self.order + k)
        return total


def test_a_formula_that_branches_on_its_weight_is_tiled(backend, loops):
    layers = (layer for _ in range(3) for layer in (nn.Linear(64, 64), Series()))
    body = lambda model, x: model.layers(x * 2).mean(1)
    model, x = Net(body, layers=nn.Sequential(*layers)).double(), torch.randn(4096, 64).double()
    eager, lean, before = copy.deepcopy(model), backend(model), set(vars(model.layers[1]))
    for order in (0.3, 0.3, 1.7):
        for series in (*model.layers[1::2], *eager.layers[1::2]):
            series.order.data.fill_(order)
        torch.testing.assert_close(step(lean, model, [x]), step(eager, eager, [x]))
    assert step_peak(lean, model, x) < 0.3 * step_peak(eager, eager, x)
    assert set(vars(model.layers[1])) == before
    loops.clear()
    assert peak_bytes(lambda: model(x).sum().backward()) and not loops
