"""`step` with an optimizer, against the ordinary loop."""

import copy
import inspect
import re
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx.machine import weights
from memsave_fx.machine.order import Gradients, Order
from memsave_fx.machine.readers import Readers
from memsave_fx.meter import peak_bytes
from memsave_fx.runtime import obstacles
from tests.helpers import Net, assert_same
from tests.steps import mlp

WIDTH, DEPTH = 96, 12
WEIGHTS = 4 * DEPTH * WIDTH**2
TIGHT = {"budget": WEIGHTS * 2 // 3, "skip": "tile"}
ADAMW = partial(optim.AdamW, lr=0.01)
KINDS = [
    kind
    for name, kind in vars(optim).items()
    if inspect.isclass(kind) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


def network(body=lambda m, x: m.layers(x), device="cpu"):
    layers = (f for _ in range(DEPTH) for f in (nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()))
    model = Net(body, layers=nn.Sequential(*layers), unused=nn.Linear(4, 4, bias=False))
    model.layers[4].weight = model.layers[0].weight
    return model.to(device)


def optimizer_for(model, make):
    first, *rest = model.parameters()
    plain = {"foreach": False} if "foreach" in inspect.signature(make).parameters else {}
    return make([{"params": [first], "lr": 0.003}, {"params": rest}], **plain)


def batches(count, device="cpu"):
    return torch.randn(count, 8, WIDTH, generator=torch.Generator().manual_seed(2)).to(device)


def ordinary(model, optimizer, data, accumulate=1, clip=None, after=lambda: None):
    for count, x in enumerate(data, 1):
        loss = model(x).square().sum()
        (loss / accumulate if accumulate > 1 else loss).backward()
        if count % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
            after()


def state_of(model, optimizer):
    state = optimizer.state_dict()["state"]
    return model.state_dict(), {
        k: {n: torch.as_tensor(t).cpu() for n, t in v.items()} for k, v in state.items()
    }


def check(model, make=ADAMW, is_captured=True, steps=3, accumulate=1, clip=None, **options):
    """Returns the step, after asserting the same bits as in the ordinary loop."""
    eager, device = copy.deepcopy(model), next(model.parameters()).device
    theirs, ours = optimizer_for(eager, make), optimizer_for(model, make)
    data = batches(steps * accumulate, device)
    ordinary(eager, theirs, data, accumulate, clip, optim.lr_scheduler.StepLR(theirs, 1, 0.5).step)

    def loss(x):
        return model(x).square().sum()

    function = loss if is_captured else torch.compiler.disable(loss)
    train = memsave_fx.step(function, optimizer=ours, accumulate=accumulate, clip=clip, **options)
    scheduler = optim.lr_scheduler.StepLR(ours, 1, 0.5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Detected call of `lr_scheduler")
        for count, x in enumerate(data, 1):
            assert not train(x).requires_grad
            if count % accumulate == 0:
                scheduler.step()
    assert_same(state_of(model, ours), state_of(eager, theirs))
    assert all(weight.grad is None for weight in model.parameters())
    return train


@pytest.mark.parametrize("kind", KINDS)
def test_each_weight_is_updated_as_its_gradient_is_made(kind):
    train = check(network(), kind, is_captured=kind is optim.AdamW, budget=WEIGHTS, skip="tile")
    assert train.fitter.updater.order == Order(Gradients.USED)
    assert peak_bytes(lambda: train(batches(1)[0])) <= 0.75 * WEIGHTS


@pytest.mark.parametrize("kind", [*KINDS, partial(optim.SGD, momentum=0.9, nesterov=True)])
def test_a_large_weight_is_updated_in_pieces_with_the_same_bits(kind):
    layers = nn.Linear(WIDTH, 16, bias=False), nn.Linear(16, 2**16 + 2**12, bias=False)
    check(nn.Sequential(*layers), kind, is_captured=False, steps=2, budget="1GiB")


def test_with_no_limit_it_is_the_ordinary_loop():
    train = check(network(), partial(optim.SGD, momentum=0.9), accumulate=2, clip=0.1)
    assert train.fitter.updater.order == Order(Gradients.KEPT)


@pytest.mark.parametrize("is_captured", [True, False])
def test_clipping_runs_backward_twice(is_captured):
    train = check(network(), is_captured=is_captured, clip=0.1, **TIGHT)
    assert train.fitter.updater.order == Order(Gradients.MEASURED)
    assert peak_bytes(lambda: train(batches(1)[0])) <= TIGHT["budget"]


@pytest.mark.parametrize(("accumulate", "clip"), [(1, 0.1), (3, None), (2, 0.1)])
def test_sums_of_gradients_wait_on_the_shelf(accumulate, clip, tmp_path, device):
    place, model = "cpu" if device == "cuda" else tmp_path, network(device=device)
    train = check(model, accumulate=accumulate, clip=clip, offload=place, **TIGHT)
    assert train.fitter.updater.order == Order(Gradients.OFFLOADED)
    x = batches(1, device)[0]
    assert peak_bytes(lambda: [train(x) for _ in range(accumulate)], device) <= TIGHT["budget"]
    assert not [*tmp_path.iterdir()]


def test_state_on_the_shelf_is_saved_and_resumed(tmp_path, device):
    model, data = network(device=device), batches(4, device)
    eager = copy.deepcopy(model)
    ordinary(eager, theirs := optimizer_for(eager, ADAMW), data)
    for part, is_resumed in (data[:2], False), (data[2:], True):
        optimizer, place = optimizer_for(model, ADAMW), "cpu" if device == "cuda" else tmp_path
        if is_resumed:
            optimizer.load_state_dict(torch.load(tmp_path / "state"))
        loss = torch.compiler.disable(lambda x: model(x).square().sum())
        train = memsave_fx.step(loss, optimizer=optimizer, offload=place, **TIGHT)
        train.fitter.updater.order = Order(Gradients.USED, offloads_state=True)
        for x in part:
            train(x)
        torch.save(optimizer.state_dict(), tmp_path / "state")
    assert_same(state_of(model, optimizer), state_of(eager, theirs))
    weight = model.layers[0].weight
    assert train.fitter.store.holds(optimizer.state[weight]["exp_avg"], weight.device)


def reads_it_early(m, x):
    """The last weight's gradient is final long before backward is done with its values."""
    return m.layers((m.layers[0](x) @ m.layers[-2].weight.data).tanh())


def replays_from_it(m, x):
    with torch.no_grad():
        scale = m.layers[-2](x).repeat(1, 8).sin()
    return m.layers((m.layers[0](x).repeat(1, 8) * scale).unflatten(1, (8, -1)).sum(1))


@pytest.mark.parametrize("is_captured", [True, False])
@pytest.mark.parametrize("body", [reads_it_early, replays_from_it])
def test_a_weight_that_backward_still_reads_waits(body, is_captured):
    train = check(network(body), is_captured=is_captured, budget="min", skip="tile")
    assert train.fitter.updater.order == Order(Gradients.USED)


class Mine(optim.SGD):
    def step(self):
        for weight in self.param_groups[1]["params"][:2]:
            weight.grad.add_(self.param_groups[0]["params"][0].grad)
        return super().step()


def hooked(weights, **options):
    optimizer = optim.SGD(weights, **options)
    optimizer.register_step_pre_hook(negate)
    return optimizer


def negate(optimizer, *_):
    optimizer.param_groups[0]["params"][0].grad.neg_()


def checkpointed(m, x):
    return checkpoint(m.layers, x.requires_grad_(), use_reentrant=False)


@pytest.mark.parametrize(
    ("make", "body", "reason"),
    [(Mine, None, "Mine"), (hooked, None, "hook"), (ADAMW, checkpointed, "checkpoint")],
)
def test_it_says_when_it_keeps_the_ordinary_order(make, body, reason):
    with pytest.warns(UserWarning, match=f"after backward.*{reason}"):
        check(network(*filter(None, [body])), make, is_captured=False, budget="min")


def test_a_scaler_is_found_and_unscales():
    def run(is_lean):
        torch.manual_seed(0)
        model, scaler = network(), torch.amp.GradScaler("cpu", growth_interval=2)
        optimizer, loss = optimizer_for(model, optim.SGD), lambda x: model(x).square().sum()
        settings = {"optimizer": optimizer, "clip": 0.1, "budget": "min", "skip": "tile"}
        train = memsave_fx.step(loss, backward=lambda x: scaler.scale(x).backward(), **settings)
        for x in batches(3):
            if is_lean:
                train(x)
                continue
            scaler.scale(loss(x)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return model.state_dict(), scaler.get_scale()

    with pytest.warns(UserWarning, match="GradScaler"):
        assert_same(run(True), run(False))


def test_hooks_after_the_step_fire_once_and_sparse_and_closure_optimizers_work():
    for make, sparse in (optim.SparseAdam, True), (partial(optim.LBFGS, max_iter=3), False):
        models = [nn.Embedding(9, 4, sparse=sparse)]
        models.append(copy.deepcopy(models[0]))
        (ours, theirs), calls = (make(list(m.parameters())) for m in models), []
        ours.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        losses = [lambda m=m: m(torch.tensor([1, 2, 1])).square().sum() for m in models]

        def closure(theirs=theirs, loss=losses[1]):
            theirs.zero_grad()
            (value := loss()).backward()
            return value

        with warnings.catch_warnings(action="ignore"):
            found = memsave_fx.step(losses[0], optimizer=ours, budget="min")()
        assert_same((found, models[0].weight), (theirs.step(closure), models[1].weight))
        assert calls == [1]


def test_a_failure_names_the_weights_that_were_updated(monkeypatch):
    def update(optimizer, weight, group, update=weights.update):
        if weight is model.layers[16].weight:
            raise ValueError("no more")
        update(optimizer, weight, group)

    model = network()
    monkeypatch.setattr(weights, "update", update)
    optimizer = optimizer_for(model, ADAMW)
    train = memsave_fx.step(lambda x: model(x).sum(), optimizer=optimizer, **TIGHT)
    names = "layers.22.weight, layers.20.weight, layers.18.weight"
    with pytest.raises(
        memsave_fx.MemsaveError, match=f"3 of 12 .*{names}. layers.16.* in part.*no more"
    ):
        train(batches(1)[0])


def in_pieces(model):
    """A loss that is a leaf. Its hook runs a backward pass for each piece of the batch."""

    def loss(x):
        @torch.enable_grad()
        def replay(_):
            for piece in x.split(4):
                model(piece).square().sum().backward()

        total = torch.zeros((), requires_grad=True)
        total.register_hook(replay)
        return total

    return torch.compiler.disable(loss)


def test_a_loss_that_runs_its_own_backward_passes_is_updated_once():
    models, x = (network(), network()), batches(1)[0]
    models[1].load_state_dict(models[0].state_dict())
    ours, theirs = (optimizer_for(model, ADAMW) for model in models)
    with pytest.warns(UserWarning, match="after backward, since a hook"):
        memsave_fx.step(in_pieces(models[0]), optimizer=ours, budget=3 * WEIGHTS)(x)
    in_pieces(models[1])(x).backward()
    theirs.step()
    assert_same(state_of(models[0], ours), state_of(models[1], theirs))


def test_a_gradient_for_an_updated_weight_raises(monkeypatch):
    monkeypatch.setattr(obstacles, "why_unknown", lambda *_: None)
    monkeypatch.setattr(Readers, "is_alone", lambda *_: True)
    model = nn.Linear(WIDTH, WIDTH, bias=False)
    optimizer = optim.SGD(model.parameters())
    train = memsave_fx.step(in_pieces(model), optimizer=optimizer, budget="min")
    with pytest.raises(memsave_fx.MemsaveError, match="came for a weight that had been updated"):
        train(batches(1)[0])


def test_the_report_says_what_the_ordinary_update_costs():
    model = network()
    optimizer = optimizer_for(model, ADAMW)
    optimizer.register_step_pre_hook(lambda *_: None)
    train = memsave_fx.step(lambda x: model(x).sum(), optimizer=optimizer, budget="min")
    cost = r"after backward, since a hook on the optimizer's step.* all 396.1 KiB"
    with pytest.warns(UserWarning, match=cost):
        train(batches(1)[0])
    assert any(re.search(cost, note) for note in train.report.notes)


@pytest.mark.parametrize("case", ["new", "hidden", "bound"])
def test_the_scaler_of_a_loss_is_found(case, graphs):
    def run(is_lean):
        torch.manual_seed(0)
        model, scaler = network(), torch.amp.GradScaler("cpu", enabled=case != "new")
        optimizer, bound = optimizer_for(model, partial(optim.SGD, lr=0.1)), scaler.scale

        def hidden(x):
            with torch.autograd.graph.save_on_cpu():
                return scaler.scale(model(x).sum())

        loss = {
            "new": lambda x: scaler.scale(model(x).sum()),
            "hidden": hidden,
            "bound": lambda x: bound(model(x).sum()),
        }[case]
        train = memsave_fx.step(loss, optimizer=optimizer)
        for turn, x in enumerate(batches(3)):
            if case == "new" and turn == 1:
                scaler = torch.amp.GradScaler("cpu")
            if is_lean:
                train(x)
            else:
                loss(x).backward(), scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return model.state_dict()

    with warnings.catch_warnings(action="ignore"):
        assert_same(run(True), run(False))
    assert graphs


@pytest.mark.parametrize("clip", [None, 0.1])
def test_a_tiled_head_is_updated_during_backward(clip, loops):
    def loss(model, x):
        return nn.functional.cross_entropy(model(x), torch.arange(len(x)))

    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4000))
    eager = copy.deepcopy(model)
    ours, theirs = (optim.SGD(each.parameters(), 0.1) for each in (model, eager))
    train = memsave_fx.step(partial(loss, model), optimizer=ours, clip=clip, budget="min")
    for x in torch.randn(3, 512, 16):
        train(x)
        loss(eager, x).backward()
        nn.utils.clip_grad_norm_(eager.parameters(), clip or torch.inf)
        theirs.step(), theirs.zero_grad()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
    assert loops and train.fitter.updater.order.gradients is not Gradients.KEPT


def test_a_refusal_changes_nothing():
    model = network()
    before, optimizer = copy.deepcopy(model.state_dict()), optimizer_for(model, ADAMW)
    with pytest.raises(memsave_fx.BudgetError):
        memsave_fx.step(lambda x: model(x).sum(), optimizer=optimizer, budget=2000)(batches(1)[0])
    assert_same(model.state_dict(), before)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("given", "word"),
    [
        ({"optimizer": optim.SGD}, "Optimizer"),
        ({"optimizer": None, "clip": 1}, "give `optimizer`"),
        ({"accumulate": 0}, "whole number"),
        ({"accumulate": 2.5}, "whole number"),
        ({"clip": -1}, "positive"),
        ({"backward": False}, "nothing to update"),
    ],
)
def test_bad_arguments(given, word):
    with pytest.raises(memsave_fx.MemsaveError, match=word):
        memsave_fx.step(print, **{"optimizer": optim.SGD(network().parameters())} | given)


def test_a_held_state_dict_is_not_looked_at_again_for_every_gradient(monkeypatch):
    model, looks, is_alone = mlp(40, 8), [], Readers.is_alone
    optimizer, held = torch.optim.SGD(model.parameters(), 0.1), model.state_dict()
    before = held["78.bias"].clone()
    loss = torch.compiler.disable(lambda: model(torch.ones(2, 8)).sum())
    train = memsave_fx.step(loss, optimizer=optimizer, budget="min")
    monkeypatch.setattr(Readers, "is_alone", lambda *given: looks.append(0) or is_alone(*given))
    train()
    assert 0 < len(looks) < 10 * len(held)
    assert not torch.equal(held["78.bias"], before)
