"""Steps from other fields, modelled on public out-of-memory reports."""

from __future__ import annotations

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from benchmarks.workloads import Workload


class Sentences(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.words, self.places = nn.Embedding(2000, 64), nn.Embedding(32, 64)
        make = partial(nn.TransformerEncoderLayer, 64, 4, 256, dropout, "gelu", batch_first=True)
        self.layers = nn.ModuleList(make() for _ in range(3))

    def forward(self, ids, mask):
        h = self.words(ids) + self.places(torch.arange(ids.size(1)))
        for layer in self.layers:
            h = layer(h, src_key_padding_mask=mask == 0)
        weights = mask.unsqueeze(-1).expand(h.size()).float()
        return (h * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def texts(batch, length, words):
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))).long()
    return torch.randint(1, words, (batch, length)) * mask, mask


def sentences():
    """In-batch negatives want a batch that does not fit."""
    model, sides = Sentences(0.1), [texts(192, 32, 2000), texts(192, 32, 2000)]

    def score(a, b):
        scores = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T * 20
        return F.cross_entropy(scores, torch.arange(len(scores)))

    def cached(run):
        """Gradient caching: each piece of the batch runs again in backward, with its own draws."""
        chunks = (zip(*(part.split(8) for part in side), strict=True) for side in sides)
        again = partial(checkpoint, run, use_reentrant=False)
        return score(*(torch.cat([again(*chunk) for chunk in side]) for side in chunks))

    def loss(run):
        return score(*(run(*side) for side in sides))

    return Workload(model, (), loss, (nn.TransformerEncoderLayer,), {"chunks": cached})


class Interaction(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Sequential(nn.Linear(16, 48), nn.SiLU(), nn.Linear(48, 48))
        self.before, self.after = nn.Linear(48, 48), nn.Sequential(nn.Linear(48, 48), nn.SiLU())

    def forward(self, h, radial, fade, i, j):
        messages = self.before(h)[j] * self.filter(radial) * fade[:, None]
        return h + self.after(torch.zeros_like(h).index_add(0, i, messages) / 30)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.species, self.readout = nn.Embedding(4, 48), nn.Linear(48, 1)
        self.layers = nn.ModuleList(Interaction() for _ in range(3))

    def forward(self, data):
        data["positions"].requires_grad_(True)
        i, j = data["edges"]
        r = (data["positions"][i] - data["positions"][j]).norm(dim=-1)
        radial = torch.exp(-10 * (r[:, None] - torch.linspace(0, 2, 16)) ** 2)
        fade, h = 0.5 * (torch.cos(r * math.pi / 2) + 1), self.species(data["species"])
        for layer in self.layers:
            h = layer(h, radial, fade, i, j)
        energy = self.readout(h).sum()
        (slope,) = torch.autograd.grad([energy], [data["positions"]], create_graph=self.training)
        return {"energy": energy, "forces": -slope}


def forces():
    """One large cell, trained on the gradient of its energy."""
    positions, species, truth = (
        torch.rand(1000, 3) * 9.5,
        torch.randint(4, (1000,)),
        torch.randn(1000, 3),
    )
    edges = (torch.cdist(positions, positions).fill_diagonal_(9) < 2).nonzero().T.contiguous()

    def loss(run):
        out = run({"positions": positions.clone(), "species": species, "edges": edges})
        return (out["energy"] / 1000) ** 2 + 100 * F.mse_loss(out["forces"], truth)

    return Workload(Potential(), (), loss, (Interaction,))


def distances(a, b):
    d = -2 * torch.matmul(a, b.transpose(1, 2))
    d += (a**2).sum(-1)[:, :, None]
    d += (b**2).sum(-1)[:, None]
    return d


class Neighbours(nn.Module):
    def __init__(self, inner, outer):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(2 * inner, outer, 1, bias=False), nn.BatchNorm2d(outer), nn.LeakyReLU(0.2)
        )

    def nearest(self, x, among=None):
        return distances(x, x if among is None else among).topk(12, largest=False)[1]

    def forward(self, x):
        batch, count, width = x.shape
        near = self.nearest(x)
        others = x[torch.arange(batch).view(-1, 1, 1), near]
        own = x.view(batch, count, 1, width).repeat(1, 1, 12, 1)
        edges = torch.cat([others - own, own], -1).permute(0, 3, 1, 2).contiguous()
        return self.net(edges).max(-1)[0].transpose(1, 2).contiguous()


def points():
    """All distances of large clouds, for neighbours and the loss."""
    model = nn.Sequential(Neighbours(3, 16), Neighbours(16, 16), nn.Linear(16, 3))
    cloud, target = torch.randn(2, 2, 3072, 3)

    def loss(run):
        d = distances(cloud + run(cloud), target)
        return d.min(1)[0].mean() + d.min(2)[0].mean()

    @torch.no_grad()
    def nearest(layer, x):
        return torch.cat([Neighbours.nearest(layer, part, x) for part in x.split(256, 1)], 1)

    def chunked(run):
        for layer in model[:2]:
            layer.nearest = partial(nearest, layer)
        moved = cloud + run(cloud)
        pairs = [
            (part, b) for a, b in ((moved, target), (target, moved)) for part in a.split(256, 1)
        ]
        return 2 * torch.cat([distances(*pair).min(2)[0] for pair in pairs], 1).mean()

    return Workload(model, (), loss, (Neighbours,), {"chunks": chunked})


class Residual(nn.Module):
    def __init__(self, inner, outer):
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, inner), nn.Conv2d(inner, outer, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(4, outer), nn.Conv2d(outer, outer, 3, padding=1)
        self.skip = nn.Identity() if inner == outer else nn.Conv2d(inner, outer, 1)

    def forward(self, x):
        h = self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))
        return (self.skip(x) + h) / 1.0


class Perceive(nn.Sequential):
    def __init__(self, inner, outer):
        super().__init__(
            nn.Conv2d(inner, outer, 3, padding=1),
            nn.ReLU(True),
            nn.Conv2d(outer, outer, 3, padding=1),
            nn.ReLU(True),
        )


class PixelLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.denoise, layers = nn.Conv2d(4, 4, 3, padding=1), [nn.Conv2d(4, 32, 3, padding=1)]
        for inner, outer in ((32, 32), (32, 32), (32, 16)):
            layers += [nn.Upsample(scale_factor=2.0), nn.Conv2d(inner, inner, 3, padding=1)]
            layers += [Residual(inner, outer), Residual(outer, outer)]
        self.decode = nn.Sequential(
            *layers, nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 3, 3, padding=1)
        )
        self.stages = nn.ModuleList([Perceive(3, 16), Perceive(16, 32)])
        self.decode.requires_grad_(False), self.stages.requires_grad_(False)

    def forward(self, latent, b):
        a = self.decode(self.denoise(latent) / 0.18)
        total = F.mse_loss(a, b)
        for stage in self.stages:
            a, b = stage(a), stage(b)
            unit = [t / (t.square().sum(1, keepdim=True).add(1e-6).sqrt()) for t in (a, b)]
            total = total + (unit[0] - unit[1]).square().mean()
            a, b = F.max_pool2d(a, 2), F.max_pool2d(b, 2)
        return total


def decoder():
    """A pixel and perceptual loss through a frozen decoder, on one image."""
    latent, image = torch.randn(1, 4, 48, 48), torch.rand(1, 3, 384, 384)
    return Workload(PixelLoss(), (), lambda run: run(latent, image), (Residual, Perceive))


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = (
            nn.Parameter(torch.rand(24, 24, 8, 8, dtype=torch.cfloat) / 24) for _ in "ab"
        )
        self.skip, self.mix = (
            nn.Conv2d(24, 24, 1),
            nn.Sequential(nn.Conv2d(24, 24, 1), nn.GELU(), nn.Conv2d(24, 24, 1)),
        )

    def forward(self, x):
        waves = torch.fft.rfft2(x)
        kept = torch.zeros(waves.shape, dtype=torch.cfloat)
        kept[:, :, :8, :8] = torch.einsum("bihw,iohw->bohw", waves[:, :, :8, :8], self.low)
        kept[:, :, -8:, :8] = torch.einsum("bihw,iohw->bohw", waves[:, :, -8:, :8], self.high)
        return F.gelu(self.mix(torch.fft.irfft2(kept, s=x.shape[-2:])) + self.skip(x))


def fourier():
    """A Fourier neural operator on one fine grid."""
    ends = nn.Conv2d(24, 96, 1), nn.GELU(), nn.Conv2d(96, 1, 1)
    model = nn.Sequential(nn.Conv2d(3, 24, 1), *(Fourier() for _ in range(6)), *ends)
    x, y = torch.randn(1, 3, 256, 256), torch.randn(1, 1, 256, 256)
    return Workload(
        model, (), lambda run: (run(x) - y).flatten(1).norm(dim=1).mean() / y.norm(), (Fourier,)
    )


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(17, 128),
            nn.Softplus(),
            nn.Linear(128, 128),
            nn.Softplus(),
            nn.Linear(128, 16),
        )
        self.calls = 0

    def forward(self, t, y):
        self.calls += 1
        return 4 * self.net(torch.cat([y, t.expand(len(y), 1)], 1)) - y.roll(1, 1)


class Solver(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = Field()

    def forward(self, y):
        t, dt = torch.tensor(0.0), torch.tensor(0.05)
        k1 = self.field(t, y)
        while t < 1 - 1e-6:
            dt = torch.minimum(dt, 1 - t)
            k2 = self.field(t + dt / 2, y + dt / 2 * k1)
            k3 = self.field(t + dt * 0.75, y + dt * 0.75 * k2)
            new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
            k4 = self.field(t + dt, new)
            with torch.no_grad():
                error = (
                    dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72
                ).square().mean().sqrt() / 3e-6
            if error <= 1:
                t, y, k1 = t + dt, new, k4
            dt = dt * (0.9 * error ** (-1 / 3)).clamp(0.2, 2)
        return y


def ode():
    """Backward through an adaptive solver keeps every evaluation."""
    start, end = torch.randn(2, 2048, 16)
    return Workload(Solver(), (), lambda run: F.mse_loss(run(start), end), (Field,))


class Transducer(nn.Module):
    def __init__(self):
        super().__init__()
        self.audio = nn.GRU(40, 64, 2, batch_first=True, bidirectional=True)
        self.embed, self.text = nn.Embedding(300, 128), nn.LSTM(128, 128, batch_first=True)
        self.joint = nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 300))

    def forward(self, audio, lengths, words):
        packed = pack_padded_sequence(audio, lengths, batch_first=True, enforce_sorted=False)
        heard = pad_packed_sequence(self.audio(packed)[0], batch_first=True)[0]
        said = self.text(self.embed(words))[0]
        heard = heard.unsqueeze(2).repeat(1, 1, said.size(1), 1)
        said = said.unsqueeze(1).repeat(1, heard.size(1), 1, 1)
        return self.joint(torch.cat([heard, said], -1)).log_softmax(-1)


def transducer():
    audio, words = torch.randn(6, 120, 40), torch.randint(300, (6, 30))
    lengths = torch.tensor([120, 80, 111, 64, 97, 30])

    def loss(run):
        scores = run(audio, lengths, words)
        spoken = scores.gather(3, words[:, None, :, None].expand(-1, 120, -1, -1))
        return -(spoken[..., 0] + scores[..., 0]).logsumexp(1).mean()

    return Workload(Transducer(), (), loss, (nn.Sequential,))


FIELDS = {
    make.__name__: make for make in (sentences, points, transducer, decoder, forces, fourier, ode)
}
