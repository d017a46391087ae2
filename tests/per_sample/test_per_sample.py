"""Per-sample gradients, against a loop over the samples."""

import copy
import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn
from torch.utils._pytree import tree_map_only

from examples.per_sample import small_cnn
from memsave_fx import BudgetError, MemsaveError, per_sample_grads, per_sample_stats
from memsave_fx.meter import peak_bytes
from memsave_fx.per_sample import conv, plan
from tests.helpers import Net, assert_same


def loop(model, loss_fn, inputs, targets):
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for i in range(len(targets)):
        x = tree_map_only(torch.Tensor, lambda t, i=i: t[i : i + 1], inputs)
        output = model(**x) if isinstance(x, dict) else model(*x if type(x) is tuple else (x,))
        loss = loss_fn(output, targets[i : i + 1])
        grads = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        rows.append([grad.to_dense() for grad in grads])
    return dict(zip(weights, map(torch.stack, zip(*rows, strict=True)), strict=True))


def wavy(output, target):
    ramp = torch.arange(output.numel(), device=output.device).view(output.shape)
    return (output.sin() * ramp.cos() * target).sum()


def check(model, inputs, loss_fn=wavy, targets=None, **options):
    model = model.double()
    targets = torch.randn(5, dtype=torch.float64) if targets is None else targets
    state = copy.deepcopy(model.state_dict())
    found = per_sample_grads(model, loss_fn, inputs, targets, **options)
    assert_same(model.state_dict(), state)
    assert all(p.grad is None for p in model.parameters())
    torch.testing.assert_close(found, loop(model, loss_fn, inputs, targets))


def samples(*shape):
    return torch.randn(5, *shape, dtype=torch.float64)


@pytest.mark.parametrize("algorithm", ["unfold", "grouped"])
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Conv", {"bias": False}),
        ("Conv", {"stride": 2, "padding": 2, "dilation": 2, "groups": 2}),
        ("Conv", {"padding": "same", "padding_mode": "reflect"}),
        ("Conv", {"padding": "same", "kernel_size": 2}),
        ("Conv", {"padding": 1, "padding_mode": "circular", "groups": 4, "stride": 3}),
        ("ConvTranspose", {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2}),
        ("ConvTranspose", {"dilation": 3, "output_padding": 2}),
    ],
)
def test_convolutions(algorithm, dims, kind, options, monkeypatch):
    monkeypatch.setattr(conv, "_grouped" if algorithm == "unfold" else "_unfold", None)
    layer = partial(getattr(nn, f"{kind}{dims}d"), 4, **{"kernel_size": 3, **options})
    model = nn.Sequential(layer(4), nn.ReLU(inplace=True), layer(8))
    check(model, samples(4, *(9, 8, 7)[:dims]), algorithm=algorithm)


def test_auto_chooses_for_each_layer(monkeypatch):
    chosen, leaner = [], conv._leaner
    monkeypatch.setattr(conv, "_leaner", lambda *args: chosen.append(leaner(*args)) or chosen[-1])
    layers = nn.Conv2d(8, 8, 5, groups=8), nn.AdaptiveAvgPool2d(4), nn.Conv2d(8, 64, 3)
    check(nn.Sequential(*layers), samples(8, 32, 32))
    assert chosen[-2:] == ["unfold", "grouped"]


def net(body, **members):
    return lambda: Net(body, **{name: make() for name, make in members.items()})


LINEAR, CONV = partial(nn.Linear, 6, 6), partial(nn.Conv1d, 4, 4, 3, padding=1)
WEIGHT = lambda: nn.Parameter(torch.randn(6))
MODELS = {
    "sequence": LINEAR,
    "norms": lambda: nn.Sequential(
        nn.LayerNorm(6), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), nn.RMSNorm(6)
    ),
    "batch norm in eval mode": lambda: nn.Sequential(CONV(), nn.BatchNorm1d(4).eval(), nn.PReLU()),
    "called twice": net(lambda m, x: m.a(m.b(m.a(m.b(x)).tanh())), a=LINEAR, b=CONV),
    "weight also used bare": net(lambda m, x: m.a(x) @ m.a.weight + m.a.bias, a=LINEAR),
    "batch not first": net(lambda m, x: m.a(x.transpose(0, 1)), a=LINEAR),
    "many images a sample": net(lambda m, x: m.a(x.expand(3, 4, 6) * x[0, :3, None]), a=CONV),
    "no batch dimension": net(lambda m, x: m.b(m.a(x[0]))[0] + m.a(x[0, 0]), a=LINEAR, b=CONV),
    "constant input": net(lambda m, x: m.a(torch.ones(6).double()) * x, a=LINEAR),
    "computed bias": net(lambda m, x: F.linear(x, m.a.weight, m.w * x.sum()), a=LINEAR, w=WEIGHT),
    "unused": net(lambda m, x: m.a(x), a=LINEAR, b=LINEAR),
    "frozen": net(lambda m, x: m.b(m.a(x)), a=LINEAR, b=lambda: CONV().requires_grad_(False)),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(CONV()),
    "attention": lambda: nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True),
}


@pytest.mark.parametrize("name", MODELS)
def test_layers(name):
    check(MODELS[name](), samples(4, 6))


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 2}, {"sparse": True}, {"padding_idx": -1, "scale_grad_by_freq": True}],
)
def test_embedding_with_a_tied_head(options):
    model = Net(lambda m, x: m.head(m.embed(x)), embed=nn.Embedding(4, 6, **options))
    model.head = nn.Linear(6, 4)
    model.head.weight = model.embed.weight
    check(model, torch.randint(4, (5, 9)))


def test_layers_that_change_themselves_are_left_as_they_were():
    model = nn.Sequential(nn.Embedding(4, 6, max_norm=0.5), nn.utils.spectral_norm(LINEAR()))
    x, y = torch.randint(4, (5, 9)), torch.randn(5)
    state, attribute = copy.deepcopy(model.state_dict()), model[1].weight
    with pytest.warns(UserWarning, match="one by one"):
        found = per_sample_grads(model, wavy, x, y)
    assert_same(model.state_dict(), state)
    assert model[1].weight is attribute
    last = {name: rows[-1:] for name, rows in found.items()}
    torch.testing.assert_close(last, loop(model, wavy, x[-1:], y[-1:]))


def test_model_that_vmap_cannot_run_goes_sample_by_sample():
    model = Net(lambda m, x: m.a(x) if x.sum() > 0 else m.a(m.a(x)), a=LINEAR())
    with pytest.warns(UserWarning, match="one by one.*test_per_sample.py"):
        check(model, samples(6))


def test_tuple_and_dict_inputs():
    class Two(nn.Bilinear):
        def forward(self, a, b, scale=1):
            return super().forward(a, b) * scale

    check(Two(6, 4, 3), (samples(6), samples(4)))
    check(Two(6, 4, 3), {"b": samples(4), "a": samples(6), "scale": 3})


def test_group_norm_resnet():
    model = torchvision.models.ResNet(
        torchvision.models.resnet.BasicBlock, [1] * 4, 10, norm_layer=partial(nn.GroupNorm, 4)
    )
    check(model, samples(3, 32, 32)[:3], F.cross_entropy, torch.arange(3))


def test_transformer():
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "use_cache": False}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    tokens = torch.randint(50, (5, 7))
    inputs = {"input_ids": tokens, "attention_mask": torch.ones(5, 7).tril(3).long()}
    with pytest.warns(UserWarning, match="one by one"):
        check(model, inputs, lambda output, y: F.cross_entropy(output.logits[0], y[0]), tokens)


def test_each_sample_gets_its_own_dropout():
    model, ones = nn.Sequential(nn.Dropout(), nn.Linear(64, 1)), torch.ones(4, 64)
    call = lambda: per_sample_grads(model, lambda y, _: y.sum(), ones, None)["1.weight"]
    masks = torch.cat([call(), call()])
    assert set(masks.unique().tolist()) == {0, 2}
    assert len(masks.unique(dim=0)) == 8


def test_under_autocast_and_no_grad(device):
    model = nn.Sequential(CONV(), nn.Tanh(), LINEAR()).to(device)
    x, y = samples(4, 6).float().to(device), torch.randn(5, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = loop(model, wavy, x, y)
        with torch.no_grad():
            found = per_sample_grads(model, wavy, x, y)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)


# Memory


@pytest.fixture
def job():
    return small_cnn(), F.cross_entropy, torch.randn(24, 1, 28, 28), torch.randint(10, (24,))


def size(model, batch):
    return batch * sum(p.nbytes for p in model.parameters())


def test_budget_holds_from_the_first_call_down_to_the_minimum(job):
    with pytest.raises(BudgetError, match="per_sample_stats") as refusal:
        per_sample_grads(*job, budget=size(job[0], 24) - 1)
    least, expected = refusal.value.minimum, loop(*job)
    for budget in (least, least + 9 * 2**20):
        assert peak_bytes(partial(per_sample_grads, *job, budget=budget)) <= budget
        torch.testing.assert_close(per_sample_grads(*job, budget=budget), expected)
    assert peak_bytes(partial(per_sample_grads, *job, budget="min")) <= least


def test_repeated_calls_do_not_plan_again_or_hold_the_model(job, monkeypatch):
    model, _, x, y = small_cnn(), *job[1:]
    call = lambda model: per_sample_grads(model, lambda *a: F.cross_entropy(*a), x.clone(), y)
    call(model)
    monkeypatch.setattr(plan, "_plan", None)
    call(model)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("budget", [None, "min", "20MiB"])
def test_stats(job, budget):
    grads = loop(*job)
    norms = torch.cat([rows.flatten(1) for rows in grads.values()], 1).norm(dim=1)
    clip = norms.median().item()
    stats, scales = per_sample_stats(*job, clip=clip, budget=budget), (clip / norms).clamp(max=1)
    torch.testing.assert_close(stats.norms, norms, rtol=1e-4, atol=0)
    for name, rows in grads.items():
        torch.testing.assert_close(stats.mean[name], rows.mean(0))
        torch.testing.assert_close(stats.variance[name], rows.var(0, correction=0))
        clipped = torch.tensordot(scales, rows, 1)
        torch.testing.assert_close(stats.clipped_sum[name], clipped, rtol=1e-3, atol=1e-4)


def test_stats_need_no_more_for_a_larger_batch(job):
    model, loss_fn, x, y = job
    larger = model, loss_fn, x.repeat(4, 1, 1, 1), y.repeat(4)
    assert peak_bytes(partial(per_sample_stats, *larger, clip=1, budget="30MiB")) <= 30 * 2**20
    assert peak_bytes(partial(per_sample_stats, *larger)) < size(model, 24)


def test_variance_survives_a_large_mean_and_a_zero_gradient_its_clipping():
    x = torch.tensor([[1e4 + 1], [1e4 - 1]]).repeat(8, 1)
    stats = per_sample_stats(nn.Linear(1, 1), lambda y, _: y.sum(), x, None, budget="min")
    assert stats.variance["weight"].item() == pytest.approx(1, rel=1e-3)
    assert stats.clipped_sum is None
    stats = per_sample_stats(nn.Linear(1, 1), lambda y, _: 0 * y.sum(), x, None, clip=1)
    assert stats.clipped_sum["weight"].item() == 0


# Mistakes


@pytest.mark.parametrize("function", [per_sample_grads, per_sample_stats])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": nn.Sequential(LINEAR(), nn.BatchNorm1d(6))}, r"`1`.*eval\(\).*GroupNorm"),
        ({"model": nn.BatchNorm1d(6, track_running_stats=False).eval()}, "statistics of the batch"),
        ({"model": LINEAR().requires_grad_(False)}, "no parameter"),
        ({"model": nn.LazyLinear(3)}, "lazy"),
        ({"targets": torch.zeros(4)}, "inputs has 5, targets has 4"),
        ({"inputs": {"input": torch.zeros(())}}, r"inputs\['input'\] has none"),
        ({"inputs": 3}, "a tensor, a tuple or a dict"),
        ({"loss_fn": lambda output, _: output}, r"scalar.*\(1, 6\)"),
        ({"algorithm": "fft"}, "auto, unfold, grouped"),
        ({"budget": "lots"}, "Cannot read the budget"),
    ],
)
def test_mistakes(function, change, message):
    given = {
        "model": LINEAR(),
        "loss_fn": wavy,
        "inputs": torch.ones(5, 6),
        "targets": torch.ones(5),
    }
    with pytest.raises(MemsaveError, match=message):
        function(**given | change)


def test_bad_clip_and_empty_batch():
    job = LINEAR(), wavy, torch.ones(0, 6), torch.ones(0)
    assert per_sample_grads(*job)["weight"].shape == (0, 6, 6)
    with pytest.raises(MemsaveError, match="empty"):
        per_sample_stats(*job)
    with pytest.raises(MemsaveError, match="positive"):
        per_sample_stats(*job, clip=0)
