"""Tiling through both ways in: less memory, and eager's results up to rounding."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import memsave_fx
from examples.activation import FractionalSELU
from examples.gp_kernel import WideCNN
from memsave_fx.meter import peak_bytes
from memsave_fx.tiling.cpu_kernels import faster_way
from memsave_fx.tiling.search import Tiler
from tests.helpers import Net, assert_same, frozen, image, step, step_peak


def assert_near(found, expected, tolerance=1e-9):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(way, model, *inputs, context=contextlib.nullcontext, tolerance=1e-9, **options):
    eager, lean = copy.deepcopy(model), way(model, *inputs, **options)
    found, expected = step(lean, model, inputs, context), step(eager, eager, inputs, context)
    assert_near(found, expected, tolerance)
    return lean


def share(lean, model, *inputs):
    return step_peak(lean, model, *inputs) / step_peak(model, model, *inputs)


def double(*shape):
    return image(*shape, dtype=torch.float64)


def activated(activation, depth=2):
    layers = ((nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), activation()) for _ in range(depth))
    return nn.Sequential(*sum(layers, ()), nn.AdaptiveAvgPool2d(1)).double()


# Hand-written activations


def test_activation_keeps_only_its_input(way, loops, device):
    size = 96 if device == "cpu" else 512
    model, x = activated(FractionalSELU).to(device), double(11, 8, size, size).to(device)
    lean = check(way, model, x)
    assert len(set(loops)) == 2
    assert share(lean, model, x) < 0.25


def test_float32_activation_has_eagers_first_and_second_derivatives(rewrite, loops):
    def derivatives(run):
        (first,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    model, x = activated(FractionalSELU).float(), image(50, 8, 48, 48)
    lean = check(rewrite, model, x, tolerance=1e-4)
    assert any(faster_way(op) for op in loops[0].loop.body if op.kernel.name == "where")
    assert_near(derivatives(lean), derivatives(model), 1e-4)


@pytest.mark.slow
def test_report_names_what_is_tiled(way):
    model, x = activated(FractionalSELU), double(11, 8, 48, 48)
    report = memsave_fx.explain(model, (x,), capture=way.name)
    assert sum(row.action == "tiled" and row.module == "2" for row in report.storages) > 8
    assert report.peak == pytest.approx(step_peak(way(model, x), model, x), rel=0.1)


@pytest.mark.parametrize("options", [{"skip": "tile"}, {"exclude": ["2", "5"]}])
def test_can_be_turned_off(way, loops, options):
    way.check(activated(FractionalSELU), double(11, 8, 48, 48), **options)
    assert not loops


def test_opaque_activation_is_tiled_and_follows_its_branch(rewrite, loops):
    model, x = activated(lambda: FractionalSELU(branches=True)), double(11, 8, 48, 48)
    lean = check(rewrite, model, x)
    assert len(loops) == 2
    assert share(lean, model, x) < 0.3
    for order in (-3.0, 3.0):
        nn.init.constant_(model[2].raw_order, order)
        eager = copy.deepcopy(model)
        assert_near(step(lean, model, [x]), step(eager, eager, [x]))


def test_branching_activation_through_the_backend(backend):
    model, x = activated(lambda: FractionalSELU(branches=True)), double(11, 8, 48, 48)
    assert share(check(backend, model, x), model, x) < 0.6  # no graph runs before the first one
    assert 'capture="rewrite"' in str(memsave_fx.explain(model, (x,)))


class Counting(FractionalSELU):
    """Does more than run kernels, but only once its weight has passed a threshold."""

    def __init__(self, effect):
        super().__init__(branches=True)
        self.effect, self.calls = effect, 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        output = super().forward(x)
        return self.effect(self, output) if self.raw_order > 0 else output


@pytest.mark.parametrize(
    "effect",
    [
        lambda self, y: (setattr(self, "calls", self.calls + 1), y * self.calls)[1],
        lambda self, y: y * self.count.add_(1),
        lambda self, y: y * torch.rand(()),
        lambda self, y: y if y.sum() > 0 else -y,
    ],
)
def test_opaque_module_that_turns_out_to_do_more_runs_whole_and_once(rewrite, loops, effect):
    model, x = activated(lambda: Counting(effect), depth=1), double(11, 8, 48, 48)
    lean = check(rewrite, model, x)
    nn.init.ones_(model[2].raw_order)
    eager = copy.deepcopy(model)
    assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    assert len(loops) == 1


@pytest.mark.slow
def test_activation_in_efficientnet(rewrite, loops):
    model = torchvision.models.efficientnet_b0().features[:3].double()
    for block in [part for part in model.modules() if isinstance(part, nn.Sequential)]:
        if isinstance(block[-1], nn.SiLU):
            block[-1] = FractionalSELU().double()
    x = double(4, 3, 96, 96)
    assert share(check(rewrite, model, x, tolerance=1e-7), model, x) < 0.3
    assert loops


# Gaussian-process kernels


@pytest.mark.parametrize("sets", [(20,), (23, 17)])
def test_kernel_is_tiled_through_the_whole_network(way, loops, sets):
    model = WideCNN(depth=3, size=3).double()
    inputs = [torch.rand(n, 1, 28, 28, dtype=torch.float64) for n in sets]
    lean = check(way, model, *inputs, tolerance=1e-7)
    assert len(set(loops)) == 1
    assert share(lean, model, *inputs) < 0.2
    with torch.no_grad():
        floor = peak_bytes(lambda: model(*inputs))
    assert step_peak(way(model, *inputs, budget=floor // 2), model, *inputs) <= floor // 2


@pytest.mark.parametrize("geometry", [{"padding": 1}, {"stride": 2, "dilation": 2, "bias": False}])
def test_blur_takes_samples_as_channels(rewrite, loops, geometry):
    blur = lambda: nn.Conv2d(1, 1, 3, **geometry)
    body = lambda m, x: m.last(m.first((x * x.transpose(0, 1)).view(-1, 1, 28, 28)).tanh()).mean()
    model, x = Net(body, first=blur(), last=blur()), image(31, 1, 28, 28)
    check(rewrite, model, x, tolerance=1e-4, budget="min")
    assert any(faster_way(op) for op in loops[0].loop.body if op.kernel.name == "convolution")


def test_sizes_may_change(way, loops):
    model = WideCNN(depth=2, size=3).double()
    lean, eager = way(model, torch.rand(20, 1, 28, 28).double()), copy.deepcopy(model)
    for n in (20, 23, 17, 2):
        x = torch.rand(n, 1, 28, 28, dtype=torch.float64)
        assert_near(step(lean, model, [x]), step(eager, eager, [x]), 1e-7)
    assert len(set(loops)) == 3


# Language-model losses

WORDS = 1999


def language_model(loss, tied=False):
    def forward(self, tokens):
        return loss(self.head(self.embed(tokens).tanh()), tokens)

    model = Net(forward, embed=nn.Embedding(WORDS, 16), head=nn.Linear(16, WORDS))
    if tied:
        model.head.weight = model.embed.weight
    return model.double()


def entropy(**options):
    return lambda logits, y: F.cross_entropy(logits.view(-1, WORDS), y.view(-1), **options)


def shifted(logits, y):
    return F.cross_entropy(logits[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].reshape(-1))


WEIGHT = torch.linspace(0.1, 1, WORDS, dtype=torch.float64)
LOSSES = {
    "mean": entropy(),
    "sum": entropy(reduction="sum"),
    "none": entropy(reduction="none"),
    "ignored": entropy(ignore_index=7),
    "smoothed": entropy(label_smoothing=0.1, ignore_index=7),
    "weighted": entropy(weight=WEIGHT, ignore_index=7),
    "weighted and smoothed": entropy(weight=WEIGHT, label_smoothing=0.2, ignore_index=7),
    "shifted": shifted,
    "classes second": lambda logits, y: F.cross_entropy(logits.transpose(1, 2), y),
    "by hand": lambda z, y: (z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0]).mean(),
}


def tokens(batch=3, length=301):
    given = torch.randint(WORDS, (batch, length))
    given[:, 100:200] = 7  # so that a whole tile may be ignored
    return given


@pytest.mark.parametrize("name", LOSSES)
def test_logits_never_exist_whole(way, name):
    model, x = language_model(LOSSES[name]), tokens()
    assert step_peak(check(way, model, x), model, x) < 0.8 * x.numel() * WORDS * 8


@pytest.mark.parametrize("head", ["tied", "frozen"])
def test_one_shifted_sequence_with_a_tied_or_frozen_head(way, head):
    model, x = language_model(shifted, tied=head == "tied"), tokens(1, 901)
    model.head.requires_grad_(head == "tied")
    assert step_peak(check(way, model, x), model, x) < 0.8 * x.numel() * WORDS * 8


def test_every_target_ignored(way, loops):
    check(way, language_model(LOSSES["ignored"]), torch.full((3, 301), 7))
    assert loops


def test_upcast_under_autocast(way, loops):
    model, x = language_model(lambda logits, y: entropy()(logits.float(), y)).float(), tokens()
    check(way, model, x, context=lambda: torch.autocast("cpu"), tolerance=2e-3)
    assert loops


def test_returned_logits_are_built_once_and_may_get_a_gradient(way, loops):
    model, x = language_model(lambda logits, y: (entropy()(logits, y), logits)), tokens()
    lean = check(way, model, x)
    assert loops
    assert peak_bytes(lambda: lean(x)[0].backward()) < 1.6 * x.numel() * WORDS * 8


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_transformers(backend, loops, family):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=WORDS, use_cache=False, intermediate_size=32, **sizes
    )
    model, x = transformers.AutoModelForCausalLM.from_config(config), tokens(8, 64)
    wrapped = Net(lambda self, x: self.model(input_ids=x, labels=x).loss, model=model)
    assert share(check(backend, wrapped, x, tolerance=1e-5), wrapped, x) < 0.75
    assert loops


# Kernel workspace


def test_tight_budget_splits_convolutions_along_the_batch(way, loops):
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(True), nn.Conv2d(32, 32, 3, padding=1)
    model = frozen(nn.Sequential(*layers, nn.ReLU(True), nn.MaxPool2d(8)))
    x = image(9, 3, 48, 48)
    check(way, model, x, tolerance=0)
    assert not loops
    budget = step_peak(model, model, x) // 4
    assert step_peak(check(way, model, x, budget=budget, tolerance=1e-5), model, x) <= budget


def test_minimum_with_batch_norm_and_dropout_between_the_tiles(way, loops):
    def block():
        return nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 16, 3, padding=1)

    layers = *block(), nn.BatchNorm2d(16), *block(), nn.Dropout(), nn.AdaptiveAvgPool2d(1)
    model, x = nn.Sequential(*layers), image(7, 16, 48, 48)
    with pytest.raises(memsave_fx.BudgetError) as refusal:
        way(model, x, budget=1)(x)
    least = refusal.value.minimum
    assert step_peak(check(way, model, x, budget=least, tolerance=1e-4), model, x) <= least
    assert loops


@pytest.mark.parametrize("parts_need_grad", [False, True])
def test_concatenation_is_tiled_unless_its_gradient_is_built_anyway(parts_need_grad, monkeypatch):
    parts = nn.ParameterList(torch.randn(256, 128) for _ in range(8))
    body = lambda m, x: torch.stack(list(m.parts)).mean(0) * x
    offered, offer = [], Tiler.offer
    monkeypatch.setattr(Tiler, "offer", lambda *a: offered.extend(found := offer(*a)) or found)
    model = Net(body, parts=parts.requires_grad_(parts_need_grad))
    memsave_fx.explain(model, (torch.randn(256, 128, requires_grad=True),), budget="min")
    assert bool(offered) != parts_need_grad


# What autograd allows


ONLY_TILES = {"budget": "min", "only": "tile"}


def formula(self, x):
    for _ in range(5):
        x = (x * self.scale + self.shift).sin()
    return x


def broadcasting(body=formula):
    weights = {"scale": torch.rand(403, 1), "shift": torch.rand(401)}
    model = Net(body, **{name: nn.Parameter(t.double()) for name, t in weights.items()})
    return model, double(403, 401)


def test_broadcast_operands_and_an_uneven_last_tile(way, loops):
    check(way, *broadcasting(), **ONLY_TILES)
    assert len({len(tile.rows) for tile in loops[0].tiles}) == 2


def test_layout_is_eagers(way, loops):
    model = FractionalSELU().double()
    x = double(6, 8, 64, 64).detach().contiguous(memory_format=torch.channels_last)
    assert check(way, model, x)(x).stride() == model(x).stride()
    assert loops


def test_double_backward_retained_graphs_and_batched_gradients(way, loops):
    model, x = broadcasting(lambda self, x: formula(self, x * self.scale.exp()))

    def results(run):
        output, leaves = run(x), [x, *model.parameters()]
        first = torch.autograd.grad(output.sum(), x, retain_graph=True)
        seeds = torch.stack([torch.ones_like(x), x.detach()])
        batched = torch.autograd.grad(output, leaves, seeds, True, is_grads_batched=True)
        grads = torch.autograd.grad(output.square().sum(), leaves, create_graph=True)
        return first, batched, torch.autograd.grad(sum(g.square().mean() for g in grads), leaves)

    assert_near(results(way(model, x, **ONLY_TILES)), results(model), 1e-7)
    assert loops


def test_input_that_the_graph_changes_later_is_not_relied_on(way):
    def body(self, x):
        hidden = x * 2
        output = formula(self, hidden + 1)
        hidden += 1
        return output * hidden

    check(way, *broadcasting(body), budget="min")


def test_input_changed_before_backward_is_an_error(way, loops):
    model, x = broadcasting()
    output = way(model, x, **ONLY_TILES)(x)
    with torch.no_grad():
        model.shift.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    assert loops


def test_messages_are_tiled_in_a_fragment_whose_sizes_are_open_and_read_inside(backend, loops):
    def layer(model, given):
        x, (sources, targets), weights = given
        messages = model.linear(x).index_select(0, sources) * weights
        size = len(x), messages.size()[1]
        torch._check(size[1] == 64)
        total = messages.new_zeros(size).scatter_add_(
            0, targets[:, None].expand_as(messages), messages
        )
        torch._dynamo.graph_break()
        return total.square().mean()

    model = Net(layer, linear=nn.Linear(8, 64))
    lean = torch.compile(model, backend="memsave", dynamic=True)
    given = torch.randn(2000, 8), torch.randint(2000, (2, 40_000)), image(40_000, 1)
    lean(given).backward()
    assert loops
    peaks = [peak_bytes(lambda run=run: run(given).backward()) for run in (lean, model)]
    assert peaks[0] < 0.4 * peaks[1]
