"""The steps of other fields: distances, whole encoders, joint networks and forces."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.passes.respell.picks import pick
from memsave_fx.tiling.search import Tiler
from tests.helpers import Net
from tests.steps import eagerly, mlp, outcome
from tests.tiling.test_tile import assert_near, check, double, share


def kernels(loops):
    return {op.packet.__name__ for tiled in loops for op in tiled.loop.body}


def check_step(model, loss, most, tolerance=1e-9, steps=2, **options):
    """Each step has eager's results, in `most` of its peak."""
    eager = copy.deepcopy(model)
    peak, expected = outcome(eager, eagerly(eager, loss))
    options |= {"budget": int(most * peak)} if options.get("budget") else {}
    lean = memsave_fx.step(lambda: loss(model), **options)
    for _ in range(steps):
        own, found = outcome(model, lean)
        assert_near(found, expected, tolerance)
        assert own <= most * peak


# Distances

PAIRS = {
    "cdist": torch.cdist,
    "manhattan": lambda a, b: torch.cdist(a, b, p=1),
    "einsum": lambda a, b: torch.einsum("id,jd->ij", a, b),
    "broadcast": lambda a, b: (a[:, None] - b).abs().sum(-1),
}
REDUCTIONS = {
    "min": lambda d, dim: d.min(dim)[0],
    "amax": torch.amax,
    "topk": lambda d, dim: d.topk(3, dim, largest=False)[0],
    "logsumexp": torch.logsumexp,
    "argmin": lambda d, dim: d.gather(dim, d.argmin(dim, keepdim=True)),
}
QUICK = {("cdist", "min"), ("manhattan", "topk"), ("einsum", "amax"), ("einsum", "logsumexp")}


@pytest.mark.parametrize(
    ("pairs", "reduction"),
    [
        pytest.param(pairs, name, marks=() if (pairs, name) in QUICK else pytest.mark.slow)
        for pairs in PAIRS
        for name in REDUCTIONS
    ],
)
def test_distances_are_reduced_along_both_dimensions_with_eagers_ties(backend, pairs, reduction):
    def chamfer(self, a):
        d = PAIRS[pairs](a, self.b)
        return REDUCTIONS[reduction](d, 0).sin().mean() + REDUCTIONS[reduction](d, 1).sin().mean()

    # On a grid, most distances have an equal, and none is rounded.
    a, b = (torch.randint(9, (count, 3)).double() for count in (901, 1003))
    model = Net(chamfer, b=nn.Parameter(b + 0.5))
    assert share(check(backend, model, a.requires_grad_()), model, a) < 0.4


def test_backward_takes_the_forward_passes_indices_and_remakes_no_distance(rewrite, loops):
    model = Net(lambda self, a: (a @ self.b).min(1)[0].sqrt(), b=nn.Parameter(torch.rand(3, 999)))
    x = torch.rand(999, 3, requires_grad=True)
    loss = check(rewrite, model, x, tolerance=1e-5)(x).sum()
    with torch.profiler.profile() as profile:
        loss.backward()
    assert "min" in kernels(loops)
    assert not {"aten::min"} & {event.name for event in profile.events()}
    assert not any(value in loops[0].body.wanted for value in loops[0].loop.inner[:1])


@pytest.mark.parametrize(
    "meddle", [lambda d: d.register_hook(lambda g: 3 * g), lambda d: d.mul_(2)]
)
def test_a_pairwise_tensor_is_not_made_twice_past_a_hook_or_a_write(rewrite, meddle):
    def chamfer(self, a):
        d = a @ self.b
        first = d.min(0)[0].mean()
        meddle(d)
        return first + d.min(1)[0].mean()

    check(rewrite, Net(chamfer, b=nn.Parameter(double(3, 700).detach())), double(700, 3))


# Whole encoders


def encoder(dropout):
    layer = lambda: nn.TransformerEncoderLayer(32, 2, 128, dropout, batch_first=True)

    def embed(self, ids):
        h = self.words(ids)
        for block in self.layers:
            h = block(h, src_key_padding_mask=ids == 0)
        return F.normalize(h.mean(1), dim=1)

    return Net(embed, words=nn.Embedding(50, 32), layers=nn.ModuleList([layer(), layer()])).double()


@pytest.mark.parametrize("dropout", [pytest.param(0.0, marks=pytest.mark.slow), 0.2])
def test_a_loss_that_compares_the_batch_with_itself_gets_gradient_caching(loops, dropout):
    ids = torch.randint(50, (101, 24))

    def loss(model):
        vectors = model(ids)
        return F.cross_entropy(vectors @ vectors.roll(1, 0).T, torch.arange(len(ids)))

    check_step(encoder(dropout), loss, 0.13, budget=True)
    attention = "spread_bits" if dropout else "_scaled_dot_product_flash_attention_for_cpu"
    assert kernels(loops[:1]) >= {"embedding", "native_layer_norm", attention}


def test_a_region_with_dropout_is_replayed_with_the_same_draws(rewrite, loops):
    wide = lambda: (nn.Linear(16, 256), nn.Dropout(), nn.Linear(256, 16), nn.BatchNorm1d(16))
    model = nn.Sequential(*(layer for _ in range(6) for layer in wide())).double()
    check(rewrite, model, double(2000, 16), budget="min")
    assert "spread_bits" in kernels(loops)
    assert len(loops) > len(set(loops))


# Joint networks


def lattice(is_broken):
    heard, said = torch.randn(2, 4, 48, 32).double()
    words = torch.randint(120, (4, 1, 48, 1))

    def joint(model):
        both = heard[:, :, None].repeat(1, 1, 48, 1), said[:, None].repeat(1, 48, 1, 1)
        return model(torch.cat(both, -1)).log_softmax(-1)

    def loss(model):
        scores = joint(model)
        if is_broken:
            torch._dynamo.graph_break()
        total = scores.gather(3, words.expand(-1, 48, -1, -1)).exp().mean()
        for place in range(3):
            total = total + (total + scores[:, place::7, :, 0]).logsumexp(1).mean()
        return total

    return nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 120)).double(), loss


@pytest.mark.parametrize("budget", [None, True])
def test_picks_from_a_joint_tensor_after_a_break_share_one_gradient(loops, budget):
    check_step(*lattice(is_broken=True), 0.55, steps=3, budget=budget)
    assert "repeat" in kernels(loops)


def test_picks_have_eagers_second_derivatives_and_may_go_unused(rewrite):
    def picks(_, x):
        large = x.sin()
        return large[..., 0].square(), large.gather(1, index).exp(), large[::9, 5].cos()

    def derivatives(run):
        (first,) = torch.autograd.grad(sum(t.sum() for t in run(x)[:2]), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), x)

    index, x = torch.randint(4, (500, 6)), double(500, 400)
    model = Net(picks)
    lean = check(rewrite, model, x, skip="recompute")
    assert_near(derivatives(lean), derivatives(model))
    assert "picks_pick" in lean.code


def test_picks_stay_views_and_have_separate_backward_passes(backend):
    def picks(self, x):
        table = self.table
        return table.gather(1, index), table.gather(1, index + 1), table[0] * x

    def gradients(run, model):
        x.grad = None
        outputs = run(x)
        model.table.data.mul_(3)
        for output in reversed(outputs):
            output.sum().backward()
        return x.grad, model.table.grad

    index, x = torch.randint(4, (500, 6)), double(400)
    model = Net(picks, table=nn.Parameter(double(500, 400).detach()))
    eager, lean = copy.deepcopy(model), backend(model)
    assert_near(gradients(lean, model), gradients(eager, eager))
    assert any(node.target is pick for graph in backend.graphs for node in graph.graph.nodes)


# Gradients of gradients


def potential():
    sources, targets = torch.randint(200, (2, 9000))
    positions, truth = torch.randn(2, 200, 3).double()

    def energy(self, at):
        r = (at[sources] - at[targets]).square().sum(-1, keepdim=True)
        h = at.new_ones(200, 32)
        for layer in self.layers:
            h = h + torch.zeros_like(h).index_add(0, targets, h[sources] * layer(r)).tanh()
        return h.sum()

    def loss(model):
        at = positions.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(at), at, create_graph=True)
        return F.mse_loss(slope, truth)

    filters = (nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 32)) for _ in range(2))
    return Net(energy, layers=nn.ModuleList(filters)).double(), loss


def test_forces_are_trained_in_tiles_under_a_budget(loops):
    check_step(*potential(), 0.25, budget=True, steps=3)
    assert "index_add" in kernels(loops)


def test_a_weight_that_is_changed_unseen_between_the_two_derivatives_is_an_error():
    model, loss = potential()
    total = loss(torch.compile(model, backend="memsave"))
    model.layers[0][2].weight.data.mul_(2)
    with pytest.raises(memsave_fx.MemsaveError, match="changed"):
        total.backward()


# Solvers


class Counted(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


def test_a_module_that_counts_its_calls_is_traced_twice(graphs):
    model, x = Counted(8, 8), torch.randn(4, 8)
    model.calls = 0
    lean = torch.compile(model, backend="memsave")
    for _ in range(6):
        assert torch.equal(lean(x), F.linear(x, model.weight, model.bias).tanh())
    assert model.calls == 6
    assert type(model.calls) is int
    assert len(set(graphs)) == 2


def test_an_integer_of_another_model_is_not_taken_for_a_counter(graphs):
    x, body = torch.randn(4, 8), lambda self, x: self.layer(x).repeat(self.repeats, 1).tanh()
    for repeats in 2, 3:
        model = Net(body, layer=nn.Linear(8, 8), repeats=repeats)
        memsave_fx.step(lambda model=model: model(x).sum())()
        assert f".repeat({repeats}, 1)" in graphs[-1].code


def test_messages_are_tiled_by_edges_and_not_in_slivers_of_their_features(loops):
    nodes, weights = torch.randn(4000, 4, 32), torch.rand(50_000, 4, 1, requires_grad=True)
    source, target = torch.randint(4000, (2, 50_000))

    def loss(nodes):
        messages = nodes.index_select(0, source) * weights
        places = target.view(-1, 1, 1).expand_as(messages)
        return torch.zeros_like(nodes).scatter_add_(0, places, messages).square().mean()

    eager, lean = (nodes.clone().requires_grad_() for _ in range(2))
    loss(eager).backward()
    memsave_fx.step(loss)(lean)
    torch.testing.assert_close(lean.grad, eager.grad)
    assert {each.loop.rows for each in loops} == {50_000}


# Recurrences


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(8, 32), nn.Linear(32, 8)
        self.decay = nn.Parameter(torch.rand(32, 64))

    def forward(self, x):
        rate = self.inner(x)
        kept = torch.exp(-F.softplus(rate)[..., None] * self.decay)
        added = rate[..., None].tanh() * self.decay
        state, outputs = 0, []
        for t in range(x.shape[1]):
            state = kept[:, t] * state + added[:, t]
            outputs.append(state.mean(-1))
        return x + self.outer(torch.stack(outputs, 1))


def test_a_long_stretch_is_cut_where_little_crosses(loops):
    model, x = nn.Sequential(*(Recurrence() for _ in range(4))).double(), double(16, 16, 8)
    check_step(model, lambda model: model(x).square().mean(), 0.1, steps=1, budget=True)
    assert len(set(loops)) == len(model)


@pytest.mark.parametrize(
    "narrow",
    [
        lambda h: torch.cat(torch.var_mean(h.view(-1, 4, 64), -1), -1),
        lambda h: torch.var_mean(h.view(-1, 8, 32), -1)[1],
        lambda h: h.view(-1, 8, 32).mean(-1).mul_(0.5),
    ],
    ids=["tuple", "half a tuple", "in place"],
)
def test_parts_share_no_node(narrow, loops, monkeypatch):
    def body(self, x):
        for block in self.blocks:
            x = narrow(block(x))
        return x

    def offer(tiler, _):
        found = original(tiler, 4)  # the first level of stretches
        names = [name for region in found for name in region.nodes]
        assert len(names) == len(set(names))
        return found

    original = Tiler.offer
    monkeypatch.setattr(Tiler, "offer", offer)
    blocks = (nn.Sequential(nn.Linear(8, 256), mlp(3, 256)) for _ in range(4))
    model, x = Net(body, blocks=nn.ModuleList(blocks)).double(), double(2048, 8)
    check_step(model, lambda model: model(x).square().mean(), 0.3, steps=1, budget=True)
    assert len(set(loops)) > 1
