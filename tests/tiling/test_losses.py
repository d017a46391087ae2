"""A loss over a vocabulary is tiled together with its head, however it is spelled."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import memsave_fx
from memsave_fx.meter import peak_bytes
from tests.helpers import Net, frozen

BATCH, LENGTH, WIDTH, WORDS = 3, 160, 16, 3000
LOGITS = 4 * BATCH * LENGTH * WORDS


def picked(logits, y):
    return logits.log_softmax(-1).gather(-1, y[..., None]).squeeze(-1)


def entropy_of(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def cross_entropy(logits, y, **options):
    return F.cross_entropy(logits.flatten(0, 1), y.flatten(), **options)


def jensen_shannon(logits, y, teacher):
    ours, theirs = logits.log_softmax(-1), teacher.log_softmax(-1)
    mean = torch.logaddexp(ours, theirs) - 0.693
    halves = (F.kl_div(mean, each, reduction="sum", log_target=True) for each in (ours, theirs))
    return sum(halves) / y.numel()


def with_metrics(logits, y, _):
    with torch.no_grad():
        metrics = (logits.argmax(-1) == y).float().mean(), entropy_of(logits).mean()
    return cross_entropy(logits, y), *metrics


LOSSES = {
    "plain": lambda z, y, _: cross_entropy(z, y),
    "gather": lambda z, y, _: -picked(z, y).mean(),
    "preference": lambda z, y, _: -F.logsigmoid(picked(z[:, :-1], y[:, 1:]).mean(1).diff()).mean(),
    "logsumexp": lambda z, y, _: (z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0]).mean(),
    "one_hot": lambda z, y, _: -(z.log_softmax(-1) * F.one_hot(y, WORDS)).sum(-1).mean(),
    "entropy": lambda z, y, _: -(picked(z, y) + 0.1 * entropy_of(z)).mean(),
    "z_loss": lambda z, y, _: cross_entropy(z, y) + 0.01 * z.logsumexp(-1).square().mean(),
    "soft_cap": lambda z, y, _: cross_entropy(3 * (z / 3).tanh(), y),
    "smoothing": lambda z, y, _: cross_entropy(z, y, label_smoothing=0.1),
    "mask": lambda z, y, _: -(picked(z, y) * (y % 3 > 0)).sum() / (y % 3 > 0).sum(),
    "slices": lambda z, y, _: -picked(z[:, 20:-1, :2500], y[:, 21:] % 2500).sum(1).exp2().mean(),
    "kl": lambda z, y, t: F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="batchmean"),
    "jensen_shannon": jensen_shannon,
    "metrics": with_metrics,
}


class Case:
    def __init__(self, loss, is_frozen=False, context=contextlib.nullcontext):
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.requires_grad_(not is_frozen)
        self.teacher = frozen(nn.Sequential(nn.Linear(WIDTH, 24), nn.Linear(24, WORDS)))
        self.x, self.y = torch.randn(BATCH, LENGTH, WIDTH), torch.randint(WORDS, (BATCH, LENGTH))
        self.loss, self.context = loss, context
        self.has_teacher = loss in (LOSSES["kl"], jensen_shannon)

    def __call__(self):
        with self.context():
            with torch.no_grad():
                teacher = self.teacher(self.x) if self.has_teacher else self.x
            logits = self.head(self.body(self.x).tanh())
        return self.loss(logits.float(), self.y, teacher.float())

    def gradients(self, result, scale=1.0, **options):
        weights = [w for m in (self.body, self.head) for w in m.parameters() if w.requires_grad]
        loss = result[0] if type(result) is tuple else result
        return result, torch.autograd.grad(scale * loss, weights, **options)

    def check(self, scale=1.0, tolerance=1e-4):
        lean = memsave_fx.step(lambda: self(), backward=False)
        found, expected = self.gradients(lean(), scale), self.gradients(self(), scale)
        torch.testing.assert_close(found[0], expected[0], rtol=tolerance, atol=0, equal_nan=True)
        for ours, theirs in zip(found[1], expected[1], strict=True):
            assert (ours - theirs).norm() <= tolerance * theirs.norm()
        return lean


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_never_exist_whole(name, loops):
    case = Case(LOSSES[name], is_frozen=len(name) % 2)
    lean = case.check(scale=-3.0)
    assert loops
    assert peak_bytes(lambda: case.gradients(lean())) < LOGITS * (1 + (name == "jensen_shannon"))


def test_heads_under_autocast_move_down_to_a_loss_outside_it(loops):
    case = Case(LOSSES["kl"], context=lambda: torch.autocast("cpu", torch.bfloat16))
    lean = case.check(tolerance=2e-2)
    assert peak_bytes(lambda: case.gradients(lean())) < LOGITS


@pytest.mark.parametrize(
    ("name", "is_frozen", "runs"),
    [
        ("plain", False, 3),
        ("gather", True, 2),
        ("preference", True, 2),
        ("mask", False, 3),
        ("preference", False, 4),
    ],
)
def test_how_often_the_head_runs(name, is_frozen, runs, loops):
    """As often as in eager, unless a trained head waits for a gradient for each token."""
    case = Case(LOSSES[name], is_frozen)
    lean = case.check(scale=0.3)
    with torch.profiler.profile(record_shapes=True) as trace:
        case.gradients(lean())
    products = (e for e in trace.events() if e.name in ("aten::mm", "aten::addmm", "aten::addmm_"))
    sizes = ({size for shape in e.input_shapes for size in shape} for e in products)
    count = sum(WORDS in each for each in sizes)
    assert count == runs * len(loops[-1].tiles)


def test_a_second_backward_makes_the_tiles_again(loops):
    case = Case(LOSSES["plain"])
    loss, expected = case.check()(), case.gradients(case(), 2.0)[1]
    for _ in range(2):
        torch.testing.assert_close(case.gradients(loss, 2.0, retain_graph=True)[1], expected)
    assert loops[-1].early


def test_a_batch_with_no_target_has_gradients_of_zero(loops):
    case = Case(lambda z, y, _: cross_entropy(z, y))
    case.y.fill_(-100)
    loss, gradients = case.gradients(case.check()())
    assert loss.isnan()
    assert not any(gradient.any() for gradient in gradients)
    assert loops[-1].early


def test_logits_that_are_returned_may_get_a_gradient_too(loops):
    case = Case(lambda z, y, _: (cross_entropy(z, y), z))
    lean = memsave_fx.step(lambda: case(), backward=False, budget=2 * LOGITS)
    found, expected = (
        case.gradients(loss + logits.square().mean())[1] for loss, logits in (lean(), case())
    )
    torch.testing.assert_close(found, expected)
    assert loops[-1].early


def test_a_narrow_head_whose_logits_are_returned_is_tiled_by_default(backend, loops):
    model = Net(lambda m, x: (z := m.head(x), F.cross_entropy(z, y)), head=nn.Linear(64, 16384))
    x, y = torch.randn(1024, 64), torch.randint(16384, (1024,))
    with pytest.warns(UserWarning, match="whole"):
        backend(model)(x)
    assert loops


def language_model(is_tied):
    """It returns its logits, and its head is small enough beside them to be copied."""

    def body(m, x):
        hidden = m.words(x)
        for layer in m.layers:
            hidden = hidden + layer(hidden)
        logits = m.head(hidden)
        return cross_entropy(logits, x), logits

    layers = (nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(4))
    words, head = nn.Embedding(16000, 128), nn.Linear(128, 16000, bias=False)
    if is_tied:
        words.weight = head.weight
    model = Net(body, words=words, layers=nn.ModuleList(layers), head=head)
    return model, torch.randint(16000, (8, 128))


@pytest.mark.parametrize(("is_tied", "keeps_logits"), [(True, False), (False, True)])
def test_a_head_that_is_copied_is_tiled_by_default(is_tied, keeps_logits, backend):
    model, x = language_model(is_tied)

    def measure(run):
        def work():
            outputs = run(x)[: 1 + keeps_logits]
            outputs[0].backward()

        model.zero_grad()
        return peak_bytes(work), [weight.grad for weight in model.parameters()]

    lean = backend(model)
    with pytest.warns(UserWarning, match=r"62.5 MiB whole.*linear.*test_losses.py.*step\(\)"):
        lean(x)
    peak, found = measure(lean)
    eager, expected = measure(model)
    assert peak < 0.45 * eager
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("width", [16, 128], ids=["both_copied", "input_copied"])
def test_a_heads_gradient_is_added_in_place_from_what_eager_would_read(width, backend, loops):
    """After a write through `.data`, that is the old logits, but the new input and weight."""
    head = nn.Linear(width, WORDS)
    model = Net(lambda m, x: F.cross_entropy(m.head(x), torch.arange(512)), head=head)
    x = torch.randn(512, width)

    def gradients(run):
        given, weight = x.clone().requires_grad_(), head.weight.detach().clone()
        loss = run(given)
        given.data.mul_(2)
        if width == 16:
            head.weight.data.mul_(3)
        with torch.profiler.profile() as trace:
            found = torch.autograd.grad(loss, [given, *head.parameters()])
        head.weight.data.copy_(weight)
        return found, sum(event.name == "aten::addmm_" for event in trace.events())

    found, additions = gradients(backend(model))
    torch.testing.assert_close(found, gradients(model)[0])
    assert additions == len(loops[-1].tiles) - 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trained_head_in_half_precision_is_as_near_to_float64_as_eagers(dtype, loops, device):
    head = nn.Linear(32, 2000, bias=False, dtype=dtype, device=device)
    x = torch.randn(1024, 32, dtype=dtype, device=device, requires_grad=True)
    y = torch.randint(2000, (1024,), device=device)

    def loss(x, weight):
        return F.cross_entropy(F.linear(x, weight).float(), y, reduction="sum")

    wide = [t.detach().double().requires_grad_() for t in (x, head.weight)]
    exact, eager = (torch.autograd.grad(loss(*ts), ts) for ts in (wide, (x, head.weight)))
    memsave_fx.step(loss, budget="min")(x, head.weight)
    assert any(op.kernel.is_heavy for tiled in loops for op in tiled.loop.body)
    for ours, theirs, right in zip((x.grad, head.weight.grad), eager, exact, strict=True):
        assert ours.dtype == dtype
        assert (ours - right).norm() < 1.5 * (theirs - right).norm()


def test_a_clamp_that_first_bites_in_a_later_step_gives_eagers_gradients(loops, device):
    head, scale = nn.Linear(32, 4096, device=device), nn.Parameter(torch.ones((), device=device))
    x, y = torch.randn(2048, 32, device=device), torch.randint(4096, (2048,), device=device)

    def loss():
        return F.cross_entropy(head(x) * scale, y)

    def gradient(run, value):
        scale.data.fill_(value)
        result = run()
        scale.data.clamp_(0, 2)
        return torch.autograd.grad(result, head.weight)

    lean = torch.compile(loss, backend="memsave")
    for value in 1.0, 1.5, 3.0:
        torch.testing.assert_close(gradient(lean, value), gradient(loss, value))
    assert loops[0].early
