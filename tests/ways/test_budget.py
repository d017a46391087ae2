"""A budget is real bytes."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters

import memsave_fx
from memsave_fx import BudgetError, MemsaveError, explain
from memsave_fx.meter import peak_bytes
from tests import models
from tests.helpers import Net, assert_same, image, products, step, step_peak


def minimum(way, model, x, **options):
    with pytest.raises(BudgetError) as refusal:
        way(model, x, budget=1, **options)(x).sum().backward()
    return refusal.value.minimum


@pytest.mark.parametrize(
    ("way", "build"),
    [
        pytest.param(
            way, build, marks=[pytest.mark.slow] * ((i + j) % 2 or build is models.encoder_decoder)
        )
        for i, way in enumerate(["backend", "rewrite"])
        for j, build in enumerate(models.SHAPES)
    ],
    indirect=["way"],
)
def test_holds_from_the_first_step_and_is_predicted(way, build):
    model, x = build()
    exact = {"skip": "tile"}  # tiles round otherwise
    least, most = minimum(way, model, x, **exact), step_peak(model, model, x)
    assert least < 0.7 * most
    for budget in (least, (3 * least + most) // 4):
        lean = way(model, x, budget=budget, **exact)
        measured = step_peak(lean, model, x)
        assert measured <= budget
        eager = copy.deepcopy(model)
        assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    report = explain(model, (x,), capture=way.name, budget=budget, **exact)
    assert report.peak == pytest.approx(measured, rel=0.1)
    assert report.peak <= report.budget == budget


def test_the_least_budget_holds_with_tiles(backend, loops):
    model, x = models.densenet()
    eager = copy.deepcopy(model)
    least = minimum(backend, model, x)
    lean = backend(model, x, budget=least)
    torch.testing.assert_close(
        step(lean, model, [x]), step(eager, eager, [x]), rtol=1e-3, atol=1e-4
    )
    assert step_peak(lean, model, x) <= least
    assert loops


def test_holds_on_each_device(way, device):
    model, x = models.chain(depth=16)
    model, x = model.to(device), x.detach().to(device)
    most = peak_bytes(lambda: model(x).sum().backward(), device)
    model.zero_grad()
    lean = way(model, x, budget=most // 2)
    assert peak_bytes(lambda: lean(x).sum().backward(), device) <= most // 2


@pytest.mark.slow
def test_share_is_taken_again_for_each_shape(way):
    model, x = models.chain(depth=16)
    lean = way(model, x, budget="45%")
    # The last shape doubles eager's peak. In a bucket, the share is of the peak at its bottom.
    for given in (x, image(7, 8, 30, 30), image(16, 8, 32, 32)):
        assert 0.3 < step_peak(lean, model, given) / step_peak(model, model, given) <= 0.45


@pytest.mark.slow
def test_smaller_budget_never_predicts_a_higher_peak(rewrite):
    model, x = models.unet()
    least, most = minimum(rewrite, model, x), step_peak(model, model, x)
    budgets = range(least, most, (most - least) // 12)
    peaks = [explain(model, (x,), capture="rewrite", budget=budget).peak for budget in budgets]
    assert peaks == sorted(peaks)
    assert len(set(peaks)) > 5


def test_no_convolution_is_rerun_while_cheap_ops_suffice(way):
    model, x = models.chain()
    most = step_peak(model, model, x)
    way.check(model, x, budget=2 * most)
    assert not way.recomputed
    lean = way.check(model, x, budget=int(0.8 * most))
    assert way.recomputed
    assert products(lean, x) == products(model, x)


def test_checkpoints_nest_below_the_square_root(rewrite):
    model = Net(lambda _, x: [x := x.sin() for _ in range(256)][-1].sum())
    x = image(2**15)
    assert step_peak(rewrite.check(model, x, budget="min"), model, x) <= 14 * x.nbytes


@pytest.mark.parametrize(
    "way", ["rewrite", pytest.param("backend", marks=pytest.mark.slow)], indirect=True
)
def test_refusal_names_the_minimum_and_its_cause_and_changes_nothing(way):
    model, x = models.chain()
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    least = minimum(way, model, x)
    # Which of the two kernels takes more workspace depends on the width of the CPU's vectors.
    cause = r"backward of (conv\w*|batch_norm) in \d\.\d.*workspace"
    with pytest.raises(BudgetError, match=rf"{least} bytes.*{cause}") as error:
        way(model, x, budget=least - 1)(x)
    assert_same((model.state_dict(), torch.get_rng_state()), (state, stream))
    assert pickle.loads(pickle.dumps(error.value)).minimum == least
    with pytest.raises(BudgetError):
        explain(model, (x,), capture=way.name, budget=least - 1)
    assert explain(model, (x,), capture=way.name, budget="min").budget == least


def test_without_recomputing_a_tight_budget_is_refused(way):
    model, x = models.chain()
    with pytest.raises(BudgetError):
        way(model, x, budget="70%", skip="recompute")(x)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.square().mean(),
        lambda y: F.cross_entropy(y, torch.zeros(len(y), dtype=torch.long)),
    ],
)
def test_reserve_covers_a_loss_on_a_large_output_that_the_caller_holds(way, loss):
    layers = (layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.Tanh()))
    model, x = nn.Sequential(*layers, nn.Linear(64, 256)), image(1024, 64)
    budget = minimum(way, model, x)
    lean = way(model, x, budget=budget)

    def work():
        output = lean(x)
        loss(output).backward()

    assert peak_bytes(work) <= budget


@pytest.mark.parametrize(
    "way", ["rewrite", pytest.param("backend", marks=pytest.mark.slow)], indirect=True
)
def test_follows_growing_sizes_without_recompiling(way):
    model, x = models.chain(depth=12)
    budget = step_peak(model, model, x)
    counters.clear()
    lean = way(model, x, budget=budget)
    for batch in (6, 8, 11, 14, 13, 18):
        assert step_peak(lean, model, image(batch, 8, 32, 32)) <= budget
    assert counters["stats"]["unique_graphs"] <= 3  # Dynamo asks if a batch is below 16
    assert way.graphs[3] is way.graphs[4]
    with pytest.raises(BudgetError):
        lean(image(200, 8, 32, 32))


def test_copy_keeps_the_budget():
    model, x = models.chain(depth=16)
    twin = pickle.loads(pickle.dumps(memsave_fx.rewrite(model, (x,), budget="45%")))
    assert step_peak(twin, twin, x) <= 0.45 * step_peak(model, model, x)


def test_planning_leaves_the_users_profiler_working():
    model, x = models.chain()
    model[0][0] = nn.Conv2d(8, 8, 5, padding=2)  # a kernel that no other test has probed

    def work():
        memsave_fx.rewrite(model, (x,), budget="min")
        torch.empty(2**24, dtype=torch.uint8)

    assert peak_bytes(work) >= 2**24


def test_warns_when_a_checkpoint_outside_takes_over(way):
    model, x = models.chain()
    with (
        pytest.warns(UserWarning, match="budget is not enforced"),
        torch.autograd.graph.save_on_cpu(),
    ):
        way(model, x, budget="60%")(x)


def test_graph_past_the_limit_is_refused_or_left(way, monkeypatch):
    monkeypatch.setattr("memsave_fx.trace.observe.MAX_NODES", 10)
    model, x = models.chain()
    with pytest.raises(MemsaveError, match="at most 10 can be planned"):
        way(model, x, budget="min")(x)
    with pytest.warns(UserWarning, match="at most 10 can be planned"):
        way.check(model, x)


@pytest.mark.parametrize("budget", [1.5, "1", 80])
def test_budget_of_a_few_bytes_is_told_how_to_spell_one(way, budget):
    model, x = models.chain(depth=2)
    with pytest.raises(BudgetError, match=r"may lack its unit.*6GiB"):
        way(model, x, budget=budget)(x)


def whisper_stem():
    body = lambda m, x: m.head(F.gelu(m.conv(x)).transpose(1, 2)).square().mean()
    return Net(body, conv=nn.Conv1d(16, 256, 3), head=nn.Linear(256, 4)), image(4, 16, 128)


def gelu_then_sum():
    layers = (layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.GELU()))
    return Net(lambda m, x: m.layers(x).sum(), layers=nn.Sequential(*layers)), image(1024, 64)


def straight_through():
    def body(_, x):
        for _ in range(12):
            x = x + 1
            x.data.clamp_(-1, 1)
            x = x.sin()
        return x.mean()

    return Net(body), image(512, 64)


def recurrent():
    body = lambda m, x: m.last(m.lstm(m.first(x).relu())[0]).sum()
    layers = {"first": nn.Linear(32, 64), "lstm": nn.LSTM(64, 48, 2), "last": nn.Linear(48, 4)}
    return Net(body, **layers), image(50, 16, 32)


@pytest.mark.parametrize(
    ("way", "build"),
    [
        *((w, b) for w in ("backend", "rewrite") for b in (whisper_stem, gelu_then_sum)),
        *(("backend", straight_through), ("rewrite", straight_through), ("rewrite", recurrent)),
    ],
    indirect=["way"],
)
def test_holds_where_a_kernel_or_a_write_is_hard_to_see(way, build):
    model, x = build()
    least, most = minimum(way, model, x), step_peak(model, model, x)
    for budget in (least, max(least, int(0.85 * most))):
        assert step_peak(way.check(model, x, budget=budget), model, x) <= budget


def test_follows_the_default_dtype(way):
    def body(self, x):
        h = x * (self.counts / 3)
        return (h * h.sigmoid() * h.exp().tanh() + h.sin() * h * self.counts.sqrt()).sum()

    model, x = Net(body, counts=nn.Buffer(torch.randint(1, 9, (256, 256)))), image(256, 256)
    lean = way(model, x, budget="70%")
    try:
        for dtype in (torch.float32, torch.float64):
            torch.set_default_dtype(dtype)
            assert step_peak(lean, model, x) <= 0.7 * step_peak(model, model, x)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("way", "has_breaks"),
    [("backend", False), ("rewrite", False), ("backend", True)],
    indirect=["way"],
)
@pytest.mark.slow
def test_retained_graph_is_warned_of_once_and_then_fits(way, has_breaks):
    def peak(run, retain):
        model.zero_grad()
        return peak_bytes(lambda: run(x).backward(retain_graph=retain))

    def body(self, x):
        x = self.layers[:18](x)
        if has_breaks:
            torch._dynamo.graph_break()
        return self.layers[18:](x).sum()

    block = lambda: (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())
    model = Net(body, layers=nn.Sequential(*(layer for _ in range(12) for layer in block())))
    x = torch.randn(1024, 64)
    budget = int(0.45 * peak(model, False))
    lean = way(model, x, budget=budget)
    assert [peak(lean, False) for _ in range(2)][-1] <= budget
    with pytest.warns(UserWarning, match=r"over the budget by [\d.]+ .iB.*retain_graph") as caught:
        peaks = [peak(lean, True) for _ in range(4)]
    assert len(caught) == 1
    assert peaks[-1] <= budget < peaks[0]


def test_warns_once_when_the_tape_cannot_follow_the_plan(rewrite):
    def body(_, x):
        y = (x * 2)[:, :, :, :28]
        y.reshape(-1).mul_(3)  # changes `y` only if nothing was sliced off
        return F.pad(y.sin(), (0, x.size(3) - y.size(3)))

    model, x = models.chain(lambda: Net(body))
    lean = rewrite(model, x, budget=step_peak(model, model, x) // 2)
    eager, narrow = copy.deepcopy(model), image(8, 8, 32, 28)
    with pytest.warns(
        UserWarning, match=r"over the budget by [\d.]+ .iB.*test_budget.py"
    ) as caught:
        for _ in range(2):
            assert_same(step(lean, model, [narrow]), step(eager, eager, [narrow]))
    assert len(caught) == 1


# Graph breaks


def broken(between=lambda x: x):
    def body(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        x = self.second(between(x))
        torch._dynamo.graph_break()
        return self.third(x)

    (first, x), (second, _), (third, _) = (models.chain(depth=6) for _ in range(3))
    return Net(body, first=first[:-1], second=second[:-1], third=third), x


@pytest.mark.slow
def test_fragments_share_one_budget(backend):
    model, x = broken()
    budget = step_peak(model, model, x) * 2 // 5
    lean = backend.check(model, x, budget=budget)
    assert 0.85 * budget < step_peak(lean, model, x) <= budget
    assert explain(model, (x,), budget=budget).peak == pytest.approx(budget, rel=0.15)


@pytest.mark.slow
def test_fragments_minimum_works(backend):
    model, x = broken()
    with pytest.raises(BudgetError) as refusal:
        backend(model, budget=x.nbytes)(x).sum().backward()
    least = refusal.value.minimum
    assert model.first[0][0].weight.grad is None
    lean = backend.check(model, x, budget=least)
    assert step_peak(lean, model, x) <= least < 0.35 * step_peak(model, model, x)


@pytest.mark.slow
def test_fragments_with_room_to_spare_recompute_nothing(backend, remade):
    model, x = broken()
    lean = backend(model, budget="10GiB")
    for _ in range(3):
        lean(x).sum().backward()
    assert backend.graphs and not backend.recomputed and not remade


def test_one_graph_that_runs_many_times(backend):
    def block(self, x):
        torch._dynamo.graph_break()
        return self.layers(x)

    blocks = (Net(block, layers=models.chain(depth=3)[0][:-1]) for _ in range(6))
    model, x = nn.Sequential(*blocks, Net(lambda _, x: x.mean((2, 3)))), image(8, 8, 32, 32)
    budget = step_peak(model, model, x) // 2
    assert step_peak(backend.check(model, x, budget=budget), model, x) <= budget


@pytest.mark.slow
def test_each_model_has_its_own_account(backend):
    (first, x), (second, _) = broken(), broken()
    budget = step_peak(first, first, x) // 2
    a, b = (backend.check(model, x, budget=budget) for model in (first, second))
    alone = step_peak(a, first, x)
    pending = b(x)
    assert step_peak(a, first, x) == alone <= budget
    pending.sum().backward()


@pytest.mark.slow
def test_uncaptured_code_between_fragments_is_inside_the_budget(backend):
    model, x = broken(torch.compiler.disable(lambda x: x.sin().sin()))
    lean = backend.check(model, x, budget="60%")
    assert step_peak(lean, model, x) <= 0.6 * step_peak(model, model, x)


@pytest.mark.slow
@pytest.mark.parametrize("holds_logits", [False, True])
def test_gpt2(backend, holds_logits):
    config = transformers.GPT2Config(
        n_layer=4, n_embd=64, n_head=2, vocab_size=999, use_cache=False
    )
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(999, (4, 128))

    def peak(run):
        def work():
            output = run(input_ids=tokens, labels=tokens)
            loss = output.loss
            output = output if holds_logits else None
            loss.backward()

        model.zero_grad()
        return peak_bytes(work)

    budget = peak(model) * 2 // 5
    lean = backend(model, budget=budget, skip="tile")  # a tiled head rounds otherwise
    peak(lean)
    let_go = 0 if holds_logits else 4 * tokens.numel() * 999  # which the plan takes to stay
    assert 0.85 * budget - let_go < peak(lean) <= budget
    loss = lambda run: lambda tokens: run(input_ids=tokens, labels=tokens).loss
    assert_same(step(loss(lean), model, [tokens]), step(loss(model), model, [tokens]))
