"""Whole training loops, drawn from a seed. Each can run as plain PyTorch or through memsave."""

import ctypes
import functools
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

import memsave_fx

WIDTH, DEPTH = 48, 5
WEIGHTS = 4 * 2 * DEPTH * WIDTH**2


class World:
    """All the state of one run."""

    def __init__(self, seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        self.model = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH, bias=False))
            for _ in range(DEPTH)
        )
        self.model.norm = nn.BatchNorm1d(WIDTH)
        self.model.register_buffer("center", torch.zeros(WIDTH))
        self.counts, self.seen, self.turn = Counter(dict.fromkeys(COUNTED, 0)), [], 0
        self.torch_own = torch.Generator().manual_seed(seed)
        self.numpy_own, self.python_own = np.random.default_rng(seed), random.Random(seed)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
        self.scaler.scale(torch.ones(()))  # as if for another model
        self.board, self.pointed = np.zeros((512, WIDTH), np.float32), torch.ones(WIDTH)
        self.projection = functools.cache(lambda: torch.randn(WIDTH))
        self.first_turn = functools.cache(lambda: 1.0 + self.turn)
        self.strength = [1.0]

    def state(self, optimizer):
        return {
            "model": self.model.state_dict(),
            "gradients": [weight.grad for weight in self.model.parameters()],
            "optimizer": optimizer.state_dict()["state"],
            "counts": dict(self.counts),
            "seen": [tensor.grad if tensor.requires_grad else tensor for tensor in self.seen],
            "scale": self.scaler.get_scale(),
            "torch": [torch.rand(1), torch.rand(1, generator=self.torch_own)],
            "numpy": [np.random.rand(), self.numpy_own.random()],
            "python": [random.random(), self.python_own.random()],
        }


COUNTED = ("function", "checkpoint", "backward", "hook", "optimizer", "untraced", "raised")


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * (x.sigmoid() * (1 + x * (1 - x.sigmoid())))


class Detached(Swish):
    @staticmethod
    def backward(ctx, grad):
        with torch.no_grad():
            slope = ctx.saved_tensors[0].sigmoid()
        return grad * slope


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad + 0.01 * torch.randn_like(grad)


class Peeking(torch.autograd.Function):
    """Its backward reads a weight that autograd does not know of."""

    @staticmethod
    def forward(ctx, x, world):
        ctx.world = world
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        ctx.world.counts["backward"] += 1
        return grad + 0.1 * ctx.world.model[4][2].weight[0], None


class Reversed(torch.autograd.Function):
    """Its backward reads a list that changes after its forward."""

    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength[0] * grad, None


@torch.compiler.disable
def write_unseen(tensor, write):
    """As an extension does: no kernel is dispatched, and no version counter moves."""
    with _disable_current_modes():
        write(tensor.data)


@torch.compiler.disable
def write_through_pointer(tensor, number):
    """As Triton does."""
    ctypes.c_float.from_address(tensor.data_ptr() + 4).value = number


# Pieces of the function. Each takes the world, a block of its own and an activation.


def plain(w, block, h):
    return block(h)


def dropout(w, block, h):
    return F.dropout(block(h), 0.2)


def batch_norm(w, block, h):
    return w.model.norm(block(h)).relu()


def graph_break(w, block, h):
    return block(h) if h.isfinite().all() else h


def reassigned_buffer(w, block, h):
    w.model.center = 0.9 * w.model.center + 0.1 * h.detach().mean(0)
    return block(h - w.model.center)


def torch_generator(w, block, h):
    return block(h + torch.randn(h.shape, generator=w.torch_own))


def numpy_draws(w, block, h):
    noise = np.random.rand(WIDTH) + w.numpy_own.random(WIDTH)
    return block(h * torch.from_numpy(noise).float() / np.sqrt(2))


def python_draws(w, block, h):
    order = [0.5, 1.0, 2.0]
    w.python_own.shuffle(order)
    return block(h * random.uniform(0.5, 1) * w.python_own.random() * order[0])


def numpy_state(w, block, h):
    for turn in range(3):
        h = h + block((torch.from_numpy(w.board[: len(h)]) + 1).sin())
        w.board[turn + w.turn, turn] += 1
    return h


def numpy_export(w, block, h):
    scale = torch.full_like(h, 0.5)
    h = block(h * (scale + 1).sin())
    scale.numpy()[w.turn, 3] = 2
    return h * (scale + 1).sin()


def pointer_write(w, block, h):
    h = block(h * (w.pointed * torch.ones_like(h)).cos())
    write_through_pointer(w.pointed, w.turn + 2.0)
    return h


def extension_fills(w, block, h):
    filled = torch.zeros_like(h)
    write_unseen(filled, lambda t: t[1].fill_(w.turn))
    return block(h * (filled + 1).sqrt())


def extension_overwrites(w, block, h):
    h = block[0](h)
    write_unseen(h, lambda t: t[::7].neg_())
    return block[2](h.sin())


def extension_swaps(w, block, h):
    def swap(tensor):
        tensor[[1, 2]] = tensor[[2, 1]]

    h = block[0](h)
    write_unseen(h, swap)
    return block[2](h.sin())


def cached_number(w, block, h):
    return block(h * w.first_turn())


def saved_on_cpu(w, block, h):
    with torch.autograd.graph.save_on_cpu():
        return block(h)


def cached_draw(w, block, h):
    return block(h * w.projection())


def asks_if_traced(w, block, h):
    if not torch.compiler.is_compiling():
        w.counts["untraced"] += 1
    return block(h)


def kernel_error_caught(w, block, h):
    try:
        scale = torch.linalg.cholesky(-h.detach().square().mean().view(1, 1))
    except torch.linalg.LinAlgError:
        scale = 0.5
    return block(h) * scale


def tracer_error(w, block, h):
    where = {"device": h.device, "dtype": h.dtype, "layout": torch.strided}
    return block(h + torch.randn(h.shape, generator=None, **where))


def checkpointed(w, block, h):
    return checkpoint(partial(batch_norm, w, block), h, use_reentrant=False)


def reentrant(w, block, h):
    return checkpoint(partial(dropout, w, block), h, use_reentrant=True) + block(h)


def counting_checkpoint(w, block, h):
    def counted(h):
        w.counts["checkpoint"] += 1
        return block(h)

    return checkpoint(counted, h, use_reentrant=False)


def function(w, block, h):
    return Swish.apply(block(h))


def noisy_function(w, block, h):
    return Noisy.apply(block(h))


def peeking_function(w, block, h):
    return Peeking.apply(block(h), w)


def reversed_gradient(w, block, h):
    h = Reversed.apply(block(h), w.strength)
    w.strength[0] *= 0.9
    return h


def penalty(kind, w, block, h):
    out = kind.apply(block(h := h + w.model[0][0].bias))
    (slope,) = torch.autograd.grad(out.sum(), h, create_graph=True)
    return out + slope.square()


def tensor_hook(w, block, h):
    h = block(h)
    h.register_hook(lambda grad: grad * w.strength[0] + 0.1 * w.model[4][2].weight[0])
    w.strength[0] *= 0.9
    return h


def node_hook(w, block, h):
    h = block(h)
    h.grad_fn.register_prehook(lambda grads: (grads[0] + 0.1 * w.model[4][2].weight[0],))
    return h


def nested_backward(w, block, h):
    def again(_):
        with torch.enable_grad():
            w.model[4](torch.ones(WIDTH)).sum().backward()

    h = block(h)
    h.register_hook(again)
    return h


def retained_gradient(w, block, h):
    h = block(h)
    h.retain_grad()
    w.seen.append(h)
    return h


def frozen_for_a_moment(w, block, h):
    last = w.model[4][2].weight
    was_trained = last.requires_grad
    h = block(h) * last.requires_grad_(False)[0].sum().sign() * w.model.norm.weight
    h = F.layer_norm(h, (WIDTH,), w.model[4][0].bias.requires_grad_(False))
    last.requires_grad_(was_trained), w.model[4][0].bias.requires_grad_(True)
    return h


def detached_weight(w, block, h):
    return block(h) * w.model[4][2].weight.detach()[0]


def unfreezes(w, block, h):
    return block.requires_grad_(True)(h)


def raises(w, block, h):
    h = block(h)
    assert w.turn != 1 or h.isnan().any()
    return h


PIECES = {
    piece.__name__: piece
    for piece in (
        *(plain, dropout, batch_norm, graph_break, reassigned_buffer, torch_generator),
        *(numpy_draws, python_draws, numpy_state, numpy_export, pointer_write, extension_fills),
        *(extension_overwrites, cached_draw, asks_if_traced, kernel_error_caught, tracer_error),
        *(extension_swaps, cached_number, saved_on_cpu, reversed_gradient),
        *(checkpointed, reentrant, counting_checkpoint, function, noisy_function),
        *(peeking_function, tensor_hook, node_hook, nested_backward, retained_gradient),
        *(frozen_for_a_moment, detached_weight, unfreezes, raises),
    )
} | {"penalty": partial(penalty, Swish), "detached_penalty": partial(penalty, Detached)}


# What the loop does to the model and the optimizer. Each is called before every turn.


def at_turn(turn):
    return lambda event: functools.wraps(event)(lambda w, o: w.turn == turn and event(w, o))


def centralise(w, optimizer, *_):
    w.counts["optimizer"] += 1
    for weight in optimizer.param_groups[0]["params"]:
        if weight.grad is not None:
            weight.grad -= weight.grad.mean()


@at_turn(0)
def tied(w, optimizer):
    w.model[0][2].weight = w.model[4][2].weight


@at_turn(0)
def tied_by_data(w, optimizer):
    w.model[4][2].weight.data = w.model[1][0].weight.data
    w.model[4][0].bias.data = w.model.norm.weight.data


@at_turn(0)
def step_pre_hook(w, optimizer):
    optimizer.register_step_pre_hook(partial(centralise, w))


@at_turn(1)
def step_post_hook(w, optimizer):
    weight = w.model[4][2].weight
    optimizer.register_step_post_hook(lambda *_: w.counts.update(hook=weight.grad is not None))


@at_turn(0)
def wrapped_step(w, optimizer):
    inner = optimizer.step
    optimizer.step = functools.wraps(inner)(lambda: (centralise(w, optimizer), inner())[1])


@at_turn(0)
def subclassed(w, optimizer):
    class Centralised(type(optimizer)):
        def _init_group(self, *args, **kwargs):
            centralise(w, self)
            return super()._init_group(*args, **kwargs)

    optimizer.__class__ = Centralised


@at_turn(0)
def listed_twice(w, optimizer):
    optimizer.param_groups[0]["params"].append(w.model[1][0].weight)


@at_turn(0)
def weight_hook(w, optimizer):
    w.model[4][0].weight.register_hook(lambda grad: grad + 0.01 * torch.randn_like(grad))


@at_turn(1)
def accumulation_hook(w, optimizer):
    last = w.model[4][2].weight
    hook = lambda _: w.counts.update(hook=last.grad is not None)
    w.model[4][0].weight.register_post_accumulate_grad_hook(hook)


@at_turn(2)
def late_module_hook(w, optimizer):
    w.model[1][1].register_forward_hook(lambda module, args, output: output * 0.5)


@at_turn(1)
def module_backward_hook(w, optimizer):
    w.model[4].register_full_backward_hook(lambda *_: w.counts.update(hook=1))


@at_turn(1)
def freezes(w, optimizer):
    w.model[1].requires_grad_(False)


@at_turn(2)
def drops_gradients(w, optimizer):
    optimizer.zero_grad()


@at_turn(1)
def zeroes_gradients(w, optimizer):
    optimizer.zero_grad(set_to_none=False)


def holds_gradient(w, optimizer):
    if (grad := w.model[4][2].weight.grad) is not None:
        w.seen.append(grad.mul_(0.5))


EVENTS = {
    event.__name__: event
    for event in (
        *(tied, tied_by_data, step_pre_hook, step_post_hook, wrapped_step, subclassed),
        *(listed_twice, weight_hook, accumulation_hook, late_module_hook, module_backward_hook),
        *(freezes, drops_gradients, zeroes_gradients, holds_gradient),
    )
}
OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.05, weight_decay=0.1),
    "momentum": partial(optim.SGD, lr=0.05, momentum=0.9),
    "adamw": partial(optim.AdamW, lr=0.01),
    "fused": partial(optim.AdamW, lr=0.01, fused=True),
    "rmsprop": partial(optim.RMSprop, lr=0.003),
}
LIMITS = {
    "none": {},
    "min": {"budget": "min"},
    "share": {"budget": "85%"},
    "bytes": {"budget": 3 * WEIGHTS},
    "roomy": {"budget": "1GiB"},
    "memory": {"memory": "auto"},
}
FEATURES = [*PIECES, *EVENTS]


@dataclass
class Program:
    seed: int
    pieces: list
    events: list
    optimizer: str
    accumulate: int
    clip: float | None
    scaling: str | None  # where the loss is scaled
    rows: list
    way: str
    is_captured: bool
    limit: str
    offloads: bool


# Settings under which a plain program has its gradients used, measured, or shelved, in backward.
EARLY = [
    {"accumulate": 1, "clip": None, "offloads": False},
    {"accumulate": 1, "clip": 0.05, "offloads": False},
    {"accumulate": 2, "offloads": True},
]


def draw(seed, captured_share):
    """The seeds go through the features in turn. In the first turns of every eight, each feature
    is alone with one order of updating, as another feature might rule that order out."""
    rng, (turn, index) = random.Random(seed), divmod(seed, len(FEATURES))
    is_alone = turn % 8 < len(EARLY)
    features = [FEATURES[index], *rng.sample(FEATURES, 0 if is_alone else rng.choice([0, 1, 2, 4]))]
    pieces = [name for name in features if name in PIECES][:3]
    pieces += rng.choices(["plain", "plain", "dropout", "batch_norm"], k=3 - len(pieces))
    rng.shuffle(pieces)
    is_captured = rng.random() < captured_share
    program = Program(
        seed=seed,
        pieces=pieces,
        events=[name for name in EVENTS if name in features],
        optimizer=rng.choice([*OPTIMIZERS]),
        accumulate=rng.choice([1, 1, 1, 2, 3]),
        clip=rng.choice([None, None, 0.05]),
        scaling=rng.choice([None] * 8 + ["function", "backward"]),
        rows=rng.choice([[32] * 6, [256] * 6, [32, 32, 48, 64, 32, 40]]),
        way=rng.choice(["update"] * 6 + ["step", "caller"] + ["backend"] * 2 * is_captured),
        is_captured=is_captured,
        limit=rng.choice([*LIMITS, "min", "min", "min"]),
        offloads=rng.random() < 0.4,
    )
    if is_alone:
        return replace(program, way="update", limit="min", scaling=None, **EARLY[turn % 8])
    return program


def run(program, folder=None):
    """Without a `folder` it is the plain loop. Returns all that it leaves, and what it called."""
    w, p = World(program.seed), program
    optimizer = OPTIMIZERS[p.optimizer](w.model.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    first, second, third = (PIECES[name] for name in p.pieces)
    scales_inside = p.scaling == "function"

    def loss_of(x):
        w.counts["function"] += 1
        h = first(w, w.model[1], w.model[0](x))
        h = third(w, w.model[3], second(w, w.model[2], h))
        loss = w.model[4](h).square().mean()
        return w.scaler.scale(loss) if scales_inside else loss

    def backward(loss):
        (w.scaler.scale(loss) if p.scaling == "backward" else loss).backward()

    def update():
        if p.scaling and p.clip:
            w.scaler.unscale_(optimizer)
        if p.clip:
            weights = optimizer.param_groups[0]["params"]
            nn.utils.clip_grad_norm_([*dict.fromkeys(weights)], p.clip)
        (w.scaler.step(optimizer), w.scaler.update()) if p.scaling else optimizer.step()
        optimizer.zero_grad()

    call = _through_memsave(p, loss_of, optimizer, backward, folder) if folder else loss_of
    losses, calls = [], 0
    for w.turn, rows in enumerate(p.rows[: 2 + 2 * min(2, p.accumulate)]):
        if "unfreezes" in p.pieces:
            w.model[1:4].requires_grad_(False)
        for name in p.events:
            EVENTS[name](w, optimizer)
        try:
            loss = call(torch.randn(rows, WIDTH))
        except AssertionError:
            w.counts["raised"] += 1
            continue
        losses.append(loss.detach())
        calls += 1
        if loss.requires_grad:
            backward(loss / p.accumulate if p.way != "step" and p.accumulate > 1 else loss)
        if calls % p.accumulate == 0:
            if not folder or p.way != "update":
                update()
            scheduler.step()
    return w.state(optimizer) | {"losses": losses}, call


def _through_memsave(p, loss_of, optimizer, backward, folder):
    options = LIMITS[p.limit] | {"skip": "tile"}  # tiles round otherwise
    if p.way == "backend":
        return torch.compile(loss_of, backend="memsave", options=options)
    options["offload"] = p.offloads and folder
    if p.way == "caller":
        options["backward"] = False
    elif p.scaling == "backward":
        options["backward"] = backward
    if p.way == "update":
        options |= {"optimizer": optimizer, "accumulate": p.accumulate, "clip": p.clip}
    return memsave_fx.step(loss_of if p.is_captured else torch.compiler.disable(loss_of), **options)
