"""Seeded random graphs with branches, views, strides, mutation, budgets and random freezing."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import assert_same, image, step, step_peak

C = 8
LAYERS = {
    "conv": lambda: nn.Conv2d(C, C, 3, padding=1),
    "reflect": lambda: nn.Conv2d(C, C, 3, padding=1, padding_mode="reflect", groups=2),
    "transposed": lambda: nn.ConvTranspose2d(C, C, 3, padding=1),
    "linear": lambda: nn.Linear(18, 18),
    "norm": lambda: nn.BatchNorm2d(C),
    "fixed_norm": lambda: nn.BatchNorm2d(C).eval(),
    "group_norm": lambda: nn.GroupNorm(2, C),
    "relu": nn.ReLU,
    "relu_": lambda: nn.ReLU(inplace=True),
    "relu6_": lambda: nn.ReLU6(inplace=True),
    "leaky": nn.LeakyReLU,
    "gelu": nn.GELU,
    "rrelu": nn.RReLU,
    "silu_": lambda: nn.SiLU(inplace=True),
    "dropout": nn.Dropout,
    "dropout_": lambda: nn.Dropout(inplace=True),
    "max_pool": lambda: nn.MaxPool2d(3, 1, 1),
    "avg_pool": lambda: nn.AvgPool2d(3, 1, 1),
}
FUNCTIONS = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "add_": lambda a, b: a.add_(b * 0.5),
    "tanh": lambda a, b: a.tanh(),
    "softmax": lambda a, b: a.softmax(-1),
    "clamp": lambda a, b: a.clamp(-1, 1),
    "transpose": lambda a, b: a.transpose(2, 3),
    "reshape": lambda a, b: a.reshape(-1, C * 18 * 18).view(-1, C, 18, 18),
    "cat": lambda a, b: torch.cat([a, b], 1)[:, 4 : 4 + C],
    "chunk": lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
    "detach": lambda a, b: a.detach() * b,
    "noise": lambda a, b: a * torch.rand_like(b),
    "relu_on_view": lambda a, b: (a[:, :3].relu_(), a)[1],
    "scale_view": lambda a, b: (a[1:].mul_(0.5), a)[1],
    "data_clamp": lambda a, b: (a.data.clamp_(-1, 1), a)[1],
    "data_add": lambda a, b: (a.data.add_(b.detach() * 0.1), a)[1],
    "strided_gelu": lambda a, b: F.gelu(a.transpose(2, 3)),
    "gelu_strided": lambda a, b: F.gelu(a).transpose(2, 3) * b,
    "sliced": lambda a, b: F.silu(torch.cat([a, b], 3)[..., ::2]),
    "mixed": lambda a, b: (a * b.double()).float(),
    "resample": lambda a, b: F.interpolate(F.max_pool2d(a, 2), scale_factor=2.0),
}
back = st.sampled_from([1, 1, 1, 2, 3, 5])
programs = st.lists(
    st.tuples(st.sampled_from([*LAYERS, *FUNCTIONS]), back, back, st.booleans()),
    min_size=4,
    max_size=16,
)


class RandomNet(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.layers = nn.ModuleList(
            LAYERS.get(name, nn.Identity)().requires_grad_(trained) for name, *_, trained in program
        )

    def forward(self, x):
        values, result = [x * 1], 0
        for layer, (name, first, second, _) in zip(self.layers, self.program, strict=True):
            a, b = (values[max(0, len(values) - n)] for n in (first, second))
            values.append(FUNCTIONS[name](a, b) if name in FUNCTIONS else layer(a))
            result = result + values[-1].mean((2, 3))
            del a, b
        return result


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking a failure would take minutes
        suppress_health_check=list(HealthCheck),
    )


def eager_step(model, x):
    try:
        return step(model, model, [x])
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error)
        assume(False)


@pytest.mark.parametrize(
    "way", ["rewrite", pytest.param("backend", marks=pytest.mark.slow)], indirect=True
)
def test_results_are_eagers_and_the_peak_is_no_higher(way):
    swapped = []

    @seeded(15 if way.name == "backend" else 50)
    @given(programs)
    def check(program):
        torch.compiler.reset()
        way.graphs.clear()
        model, x = RandomNet(program), image(4, C, 18, 18)
        eager = copy.deepcopy(model)
        expected, lean = eager_step(eager, x), way(model, x)
        assert_same(step(lean, model, [x]), expected)
        assert step_peak(lean, model, x) <= step_peak(eager, eager, x)
        swapped.append(bool(way.swaps))

    check()
    assert sum(swapped) > len(swapped) / 3


@pytest.mark.parametrize(
    "way", ["backend", pytest.param("rewrite", marks=pytest.mark.slow)], indirect=True
)
def test_any_budget_from_the_minimum_up_holds_with_eagers_results(way):
    replayed = []

    @seeded(10 if way.name == "backend" else 30)
    @given(programs, programs, st.sampled_from([0, 0, 0.1, 0.3, 0.6, 0.9]), st.booleans())
    def check(first, second, share, retains):
        torch.compiler.reset()
        way.graphs.clear()
        model, x = RandomNet(first + second), image(4, C, 18, 18)
        eager = copy.deepcopy(model)
        expected = eager_step(eager, x)
        with pytest.raises(memsave_fx.BudgetError) as refusal:
            way(model, x, budget=1)(x)
        least = refusal.value.minimum
        budget = least + int(share * max(0, step_peak(eager, eager, x) - least))
        lean = way(model, x, budget=budget)
        assert_same(step(lean, model, [x]), expected)
        assert step_peak(lean, model, x) <= budget
        replayed.append(bool(way.recomputed))
        if retains:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                peak = peak_bytes(lambda: lean(x).sum().backward(retain_graph=True))
            assert peak <= budget + sum(map(bytes_warned_of, caught))

    check()
    assert sum(replayed) > len(replayed) / 3


def bytes_warned_of(warning):
    size, unit = re.search(r"by ([\d.]+) (\w+).*retain_graph", str(warning.message)).groups()
    return (float(size) + 0.05) * 1024 ** ["B", "KiB", "MiB"].index(unit)


def test_weights_written_before_backward_give_eagers_gradients_or_an_error(way):
    replayed = []

    @seeded(6 if way.name == "backend" else 20)
    @given(programs, programs, st.sampled_from([None, None, "min"]))
    def check(first, second, budget):
        def results(run, model):
            def noisy(x):
                output = run(x)
                for weight in model.parameters():
                    weight.data.mul_(0.9).add_(0.1)
                return output

            return step(noisy, model, [x])

        torch.compiler.reset()
        way.graphs.clear()
        model, x = RandomNet(first + second), image(4, C, 18, 18)
        eager_step(copy.deepcopy(model), x)
        expected = results(eager := copy.deepcopy(model), eager)
        try:
            assert_same(results(way(model, x, budget=budget), model), expected)
        except memsave_fx.MemsaveError as error:
            assert budget and "changed after the forward pass" in str(error)
        replayed.append(bool(way.recomputed))

    check()
    assert sum(replayed) > len(replayed) / 4


@pytest.mark.parametrize("is_captured", [False, True])
def test_evicting_everything_gives_eagers_results(evict_everything, is_captured):
    @seeded(12 if is_captured else 40)
    @given(programs)
    def check(program):
        model, x = RandomNet(program), image(4, C, 18, 18)
        expected = eager_step(copy.deepcopy(model), x)
        torch.compiler.reset()
        lean = evict_everything(model, is_captured=is_captured, budget="min")
        assert_same(step(lean, model, [x]), expected)

    check()
    assert len(set(evict_everything.recomputed)) > 15


def test_evicting_holds_any_budget_from_the_minimum_up(remade):
    replayed = []

    @seeded(15)
    @given(programs, programs, st.sampled_from([0, 0, 0.1, 0.3, 0.6]))
    def check(first, second, share):
        model, x = RandomNet(first + second), image(16, C, 18, 18)
        eager_step(copy.deepcopy(model), x)
        loss, most = torch.compiler.disable(lambda: model(x).sum()), step_peak(model, model, x)
        with pytest.raises(memsave_fx.BudgetError) as refusal:
            memsave_fx.step(loss, budget=1)()
        least = refusal.value.minimum
        remade.clear()
        budget = least + int(share * max(0, most - least))
        assert peak_bytes(memsave_fx.step(loss, budget=budget)) <= budget
        replayed.append(bool(remade))

    check()
    assert sum(replayed) > len(replayed) / 2
