"""Training steps as people write them: loops, several calls, a loss outside the model."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.workloads import Workload

Run = Callable[..., Any]


def mlp(*widths: int) -> nn.Sequential:
    layers = [m for a, b in pairwise(widths) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class WordModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.decode = nn.Embedding(2000, 256), nn.Linear(256, 2000)
        self.layers = nn.ModuleList(nn.LSTM(256, 256) for _ in range(3))

    def forward(self, words: Tensor) -> Tensor:
        x = self.embed(words)
        for layer in self.layers:
            x = F.dropout(layer(x)[0], 0.2, self.training)
        return self.decode(x)


def lstm() -> Workload:
    words = torch.randint(2000, (201, 24))

    def loss(run: Run) -> Tensor:
        return F.cross_entropy(run(words[:-1]).flatten(0, 1), words[1:].flatten())

    return Workload(WordModel(), (), loss, (nn.LSTM,))


class GraphAttention(nn.Module):
    """A message for each edge, which is needed only as a sum for each node."""

    def __init__(self) -> None:
        super().__init__()
        self.project, self.score = nn.Linear(128, 128), nn.Parameter(torch.randn(4, 64) / 8)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        h = self.project(x).view(-1, 4, 32)
        weight = F.leaky_relu((torch.cat([h[source], h[target]], -1) * self.score).sum(-1)).exp()
        weight = weight / weight.new_zeros(len(x), 4).index_add(0, target, weight)[target]
        messages = h[source] * weight.unsqueeze(-1)
        return F.elu(torch.zeros_like(h).index_add(0, target, messages).flatten(1))


class GraphNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(GraphAttention() for _ in range(3))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, edges)
        return x


def graph() -> Workload:
    x, edges = torch.randn(2000, 128), torch.randint(2000, (2, 40000))
    labels, known = torch.randint(128, (2000,)), torch.rand(2000) < 0.5

    def loss(run: Run) -> Tensor:
        return F.cross_entropy(run(x, edges)[known], labels[known])

    return Workload(GraphNet(), (), loss, (GraphAttention,))


class Volume(nn.Sequential):
    def __init__(self, inner: int) -> None:
        norm = nn.InstanceNorm3d(8, affine=True)
        super().__init__(nn.Conv3d(inner, 8, 3, padding=1, bias=False), norm, nn.LeakyReLU(0.01))


def dice() -> Workload:
    """Forty classes on a volume: the loss, outside the model, holds more than the model."""
    model = nn.Sequential(Volume(1), Volume(8), Volume(8), nn.Conv3d(8, 40, 1))
    x, labels = torch.randn(2, 1, 40, 48, 48), torch.randint(40, (2, 1, 40, 48, 48))

    def loss(run: Run) -> Tensor:
        logits, axes = run(x), (0, 2, 3, 4)
        p, y = logits.softmax(1), torch.zeros_like(logits).scatter_(1, labels, 1.0)
        hit, extra, missed = (p * y).sum(axes), (p * (1 - y)).sum(axes), ((1 - p) * y).sum(axes)
        overlap = 2 * hit / (2 * hit + extra + missed + 1e-5)
        return F.cross_entropy(logits, labels[:, 0]) - overlap.mean()

    return Workload(model, (), loss, (Volume,))


def contrastive() -> Workload:
    """Two views through one encoder, then every pair of samples."""
    model, views = mlp(256, 1024, 1024, 64), torch.randn(2, 1536, 256)

    def loss(run: Run) -> Tensor:
        z = F.normalize(torch.cat([run(views[0]), run(views[1])]), dim=1)
        own = torch.eye(len(z), dtype=torch.bool, device=z.device)
        scores = (z @ z.T / 0.2).masked_fill(own, float("-inf"))
        return F.cross_entropy(scores, torch.arange(len(z), device=z.device).roll(len(z) // 2))

    return Workload(model, (), loss, (nn.Sequential,))


def rays() -> Workload:
    """One network called on 16 chunks. Chunks save nothing when all wait for one backward."""
    model, points = mlp(36, *[128] * 7, 4), torch.rand(768, 64, 3)
    colours, bands = torch.rand(768, 3), 2.0 ** torch.arange(6)

    def loss(run: Run) -> Tensor:
        angles = (points.view(-1, 3, 1) * bands).flatten(1)
        chunks = torch.cat([angles.sin(), angles.cos()], 1).chunk(16)
        raw = torch.cat([run(chunk) for chunk in chunks]).view(768, 64, 4)
        opacity = 1 - torch.exp(-F.softplus(raw[..., 3]) / 16)
        through = F.pad(1 - opacity, (1, 0), value=1.0).cumprod(1)[:, :-1]
        return F.mse_loss(((opacity * through)[..., None] * raw[..., :3].sigmoid()).sum(1), colours)

    return Workload(model, (), loss, (nn.Sequential,))


class Learner(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        shapes = [(32, 3, 3, 3), (32, 32, 3, 3), (32, 32, 3, 3), (5, 32, 4, 4)]
        self.weights = nn.ParameterList(torch.randn(shape) * 0.05 for shape in shapes)

    def forward(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        for weight in weights[:-1]:
            x = F.max_pool2d(F.group_norm(F.conv2d(x, weight, padding=1), 4).relu(), 2)
        return F.conv2d(x, weights[-1]).flatten(1)


def meta() -> Workload:
    """Gradients of gradients: four tasks, each adapted for three steps."""
    model, x, y = Learner(), torch.randn(4, 2, 10, 3, 32, 32), torch.arange(10) % 5

    def loss(run: Run) -> Tensor:
        total = torch.zeros(())
        for support, query in x:
            weights = list(model.weights)
            for _ in range(3):
                inner = F.cross_entropy(run(support, weights), y)
                grads = torch.autograd.grad(inner, weights, create_graph=True)
                weights = [w - 0.01 * g for w, g in zip(weights, grads, strict=True)]
            total = total + F.cross_entropy(run(query, weights), y)
        return total

    return Workload(model, (), loss)


class Scan(nn.Module):
    """A selective state-space layer, with its recurrence as a Python loop."""

    def __init__(self) -> None:
        super().__init__()
        self.inner, self.select = nn.Linear(64, 256), nn.Linear(128, 128 + 2 * 16)
        self.decay, self.outer = nn.Parameter(torch.rand(128, 16)), nn.Linear(128, 64)

    def forward(self, x: Tensor) -> Tensor:
        u, gate = self.inner(x).chunk(2, -1)
        rate, write, read = self.select(F.silu(u)).split([128, 16, 16], -1)
        rate = F.softplus(rate)
        kept = torch.exp(torch.einsum("bld,dn->bldn", rate, -self.decay.exp()))
        added = torch.einsum("bld,bln,bld->bldn", rate, write, u)
        state, outputs = x.new_zeros(len(x), 128, 16), []
        for t in range(x.shape[1]):
            state = kept[:, t] * state + added[:, t]
            outputs.append(torch.einsum("bdn,bn->bd", state, read[:, t]))
        return x + self.outer(torch.stack(outputs, 1) * F.silu(gate))


def scan() -> Workload:
    model, x = nn.Sequential(*(Scan() for _ in range(4))), torch.randn(12, 64, 64)
    return Workload(model, (), lambda run: run(x).square().mean(), (Scan,))


UNTIDY = {make.__name__: make for make in (lstm, graph, dice, contrastive, rays, meta, scan)}
