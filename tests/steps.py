"""Steps as people write them. Each gives its model, and a function of it that returns the loss."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import memsave_fx
from memsave_fx.meter import peak_bytes


def mlp(depth, width=64, activation=nn.Tanh):
    return nn.Sequential(
        *(m for _ in range(depth) for m in (nn.Linear(width, width), activation()))
    )


def outcome(model, run):
    """The peak of one step, and all that it leaves."""
    model.zero_grad()
    torch.manual_seed(1)
    losses = []
    peak = peak_bytes(lambda: losses.append(run().detach()))
    grads = [None if p.grad is None else p.grad.clone() for p in model.parameters()]
    return peak, (losses, grads, [b.clone() for b in model.buffers()], torch.rand(3))


def eagerly(model, loss):
    def run():
        (value := loss(model)).backward()
        return value

    return run


def check(model, loss, share, tolerance=0.0, steps=2, **options):
    """Asserts that each step, the first too, is eager's and within `share` of eager's peak."""
    eager, lean = copy.deepcopy(model), None
    for _ in range(steps):
        most, expected = outcome(eager, eagerly(eager, loss))
        options = {"budget": int(share * most)} | options
        lean = lean or memsave_fx.step(lambda: loss(model), **options)
        peak, found = outcome(model, lean)
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        assert peak <= (options["budget"] if type(options["budget"]) is int else share * most)
    return lean


def refinement():
    """A loop that ends on a value."""
    x = torch.randn(1024, 64)

    def loss(model):
        h, turns = x, 0
        while h.abs().mean() > 0 and turns < 12:
            h, turns = h + F.dropout(model(h), 0.1), turns + 1
        return h.square().mean()

    return nn.Sequential(mlp(2), nn.BatchNorm1d(64), nn.ReLU(inplace=True)), loss


def detector():
    """Sizes that depend on values."""
    x = torch.randn(2048, 64)

    def loss(model):
        h = model[0](x)
        return model[1](h[h[:, 0] > h[:, 0].median()]).square().mean()

    return nn.Sequential(mlp(8), mlp(12)), loss


def packed():
    x, lengths = torch.randn(24, 128, 32), torch.randint(8, 25, (128,))

    def loss(model):
        sequence = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return model(sequence)[1].square().mean()

    return nn.GRU(32, 32, 2, dropout=0.2, bidirectional=True), loss


def physics():
    """A loss on second derivatives."""
    points = torch.randn(1024, 64)

    def loss(model):
        x = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
        return (curve - slope).square().mean()

    return mlp(6), loss


def penalty():
    """Its double backward convolves transposed tensors, which takes much workspace."""
    x = torch.randn(16, 16, 32, 32)

    def loss(model):
        points = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
        return (
            model(x).mean() + model(-x).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
        )

    layers = (m for _ in range(5) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.LeakyReLU()))
    return nn.Sequential(*layers), loss


def functional():
    """`torch.func` refuses to run under saved-tensor hooks."""
    x = torch.randn(1024, 64)

    def loss(model):
        h = model[0](x)
        torch._dynamo.graph_break()
        return model[1](torch.func.grad(lambda y: y.sin().sum())(h)).square().mean()

    return nn.Sequential(mlp(10), mlp(10)), loss


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(square := x * x, x.sign())
        return square * x / (1 + square.max().item())

    @staticmethod
    def backward(ctx, grad):
        square, sign = ctx.saved_tensors
        return grad * (square + sign)


def custom():
    x = torch.randn(1024, 64)

    def loss(model):
        h = x
        for layer in model:
            h = Cube.apply(layer(h))
        return h.square().mean()

    return nn.ModuleList(mlp(1) for _ in range(8)), loss


class Cell(nn.Module):
    """It keeps its state in an attribute."""

    def __init__(self):
        super().__init__()
        self.layer, self.state = mlp(2), 0

    @torch.compiler.disable
    def forward(self, x):
        self.state = 0.5 * self.state + self.layer(x + self.state)
        return self.state


def stateful():
    x = torch.randn(1024, 64)

    def loss(model):
        total = sum(model(x).square().mean() for _ in range(12))
        model.state = 0
        return total

    return Cell(), loss


UNTIDY = [refinement, detector, packed, physics, penalty, functional, custom, stateful]
