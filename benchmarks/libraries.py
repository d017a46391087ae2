"""Other people's models and losses, as their libraries ship them, on batches that differ.

    python -m benchmarks.libraries                    # every program, with `step`
    python -m benchmarks.libraries gat own step:0.3   # these methods; `own` is the library's remedy
    python -m benchmarks.libraries gat dynamo         # what Dynamo alone costs to start

Each method trains four times round four batches, with SGD. Peak is the highest of a further round.
Time is each batch's best after the first round. Both are ratios to eager's. Start is what the first
round takes beyond that, as a multiple of eager's round. Error compares the losses and the first
step's gradients. Noise counts the warnings and logged errors that are not eager's or memsave's.

It needs the `libraries` extra.
"""

from __future__ import annotations

import json
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memsave_fx
from memsave_fx.meter import peak_bytes


class Program(NamedTuple):
    model: nn.Module
    loss: Callable[..., Tensor]  # of the model and a batch
    batch: Callable[[int], tuple[Any, ...]]
    remedy: Callable[[], object] | None = None


def ddpm() -> Program:
    from diffusers import DDPMScheduler, UNet2DModel

    model = UNet2DModel(
        48, layers_per_block=1, block_out_channels=(32, 64, 64),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    schedule = DDPMScheduler()

    def loss(run: Any, x: Tensor) -> Tensor:
        noise, t = torch.randn(x.shape), torch.randint(1000, (len(x),))
        return F.mse_loss(run(schedule.add_noise(x, noise, t), t).sample, noise)

    remedy = model.enable_gradient_checkpointing
    return Program(model, loss, lambda _: (torch.randn(8, 3, 48, 48),), remedy)


def segresnet() -> Program:
    """MONAI's transforms hand out a tensor subclass."""
    from monai.data import MetaTensor
    from monai.losses import DiceCELoss
    from monai.networks.nets import SegResNet

    dice, size = DiceCELoss(to_onehot_y=True, softmax=True), (1, 1, 64, 64, 48)

    def batch(_: int) -> tuple[Any, ...]:
        return MetaTensor(torch.randn(size)), MetaTensor(torch.randint(6, size).float())

    return Program(SegResNet(3, 8, 1, 6), lambda run, x, y: dice(run(x), y), batch)


def gat() -> Program:
    from torch_geometric.data import Data
    from torch_geometric.nn import GAT

    def batch(i: int) -> tuple[Any, ...]:
        n = 4000 + 137 * i
        edges, labels = torch.randint(n, (2, 50000 + 1500 * i)), torch.randint(10, (n,))
        return (Data(torch.randn(n, 64), edges, y=labels, train=torch.rand(n) < 0.5),)

    def loss(run: Any, data: Any) -> Tensor:
        return F.cross_entropy(run(data.x, data.edge_index)[data.train], data.y[data.train])

    return Program(GAT(64, 128, 3, 10, heads=4, dropout=0.2), loss, batch)


def fno() -> Program:
    from neuralop import H1Loss
    from neuralop.models import FNO

    model, h1 = FNO((12, 12), in_channels=1, out_channels=1, hidden_channels=24), H1Loss(d=2)
    return Program(
        model, lambda run, x, y: h1(run(x), y), lambda _: (*torch.randn(2, 12, 1, 64, 64),)
    )


def odeint() -> Program:
    import torchdiffeq

    class Field(nn.Sequential):
        def forward(self, t: Tensor, y: Tensor) -> Tensor:
            return 3 * super().forward(y)

    model = Field(nn.Linear(32, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 32))
    solvers, times = [torchdiffeq.odeint_adjoint, torchdiffeq.odeint], torch.linspace(0, 4, 10)

    def loss(run: Any, start: Tensor, path: Tensor) -> Tensor:
        return (solvers[-1](run, start, times, rtol=1e-5, atol=1e-6) - path).abs().mean()

    def batch(_: int) -> tuple[Any, ...]:
        return torch.randn(1024, 32), torch.randn(10, 1024, 32)

    return Program(model, loss, batch, solvers.pop)


def schnet() -> Program:
    """Trained on forces, which are the gradient of its energy."""
    from torch_geometric.nn.models import SchNet

    owner = torch.arange(24).repeat_interleave(24)
    pairs = (owner[:, None] == owner).fill_diagonal_(False).nonzero().T.contiguous()

    def edges(at: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        return pairs, (at[pairs[0]] - at[pairs[1]]).norm(dim=-1)

    def loss(run: Any, kinds: Tensor, at: Tensor, forces: Tensor) -> Tensor:
        energy = run(kinds, at := at.clone().requires_grad_(), owner)
        (slope,) = torch.autograd.grad(energy.sum(), at, create_graph=True)
        return energy.square().mean() + 10 * F.mse_loss(-slope, forces)

    def batch(_: int) -> tuple[Any, ...]:
        return torch.randint(1, 9, (576,)), 2 * torch.randn(576, 3), torch.randn(576, 3)

    return Program(SchNet(64, 64, 4, 32, interaction_graph=edges), loss, batch)


def clip() -> Program:
    from open_clip.loss import ClipLoss
    from open_clip.model import CLIP

    eyes = {"layers": 4, "width": 128, "patch_size": 8, "image_size": 64, "head_width": 32}
    words = {"context_length": 32, "vocab_size": 1000, "width": 128, "heads": 4, "layers": 4}
    model, pairs = CLIP(64, eyes, words, output_dict=True), ClipLoss()

    def batch(_: int) -> tuple[Any, ...]:
        return torch.randn(64, 3, 64, 64), torch.randint(1000, (64, 32))

    return Program(
        model, lambda run, *batch: pairs(**run(*batch)), batch, model.set_grad_checkpointing
    )


PROGRAMS = {f.__name__: f for f in (gat, fno, segresnet, schnet, odeint, ddpm, clip)}


class _Logged(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.add(str(record.msg).strip()[:60])


def prepare(method: str, program: Program, eager_peak: int) -> Callable[..., Tensor]:
    name, _, share = method.partition(":")
    budget = share if share == "min" else int(float(share or 0) * eager_peak)
    options, run = {"budget": budget} if share else {}, program.model
    if name == "step":
        return memsave_fx.step(lambda *batch: program.loss(run, *batch), **options)
    if name == "memsave":
        run = torch.compile(run, backend="memsave", options=options or None)
    if name == "dynamo":
        run = torch.compile(run, backend="eager")
    if name == "own":
        program.remedy()
    return lambda *batch: ((loss := program.loss(run, *batch)).backward(), loss.detach())[1]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def train(make: Callable[[], Program], method: str, eager_peak: int = 0) -> dict[str, Any]:
    torch.compiler.reset()
    torch.manual_seed(0)
    program, seconds, losses, logged = make(), [], [], _Logged()
    batches = [program.batch(i) for i in range(4)]
    step, weights = prepare(method, program, eager_peak), [*program.model.parameters()]
    optimizer = torch.optim.SGD(weights, 1e-6)
    for name in ("torch._dynamo", "torch._subclasses.fake_tensor"):
        logging.getLogger(name).handlers = [logged]
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for batch in 4 * batches:
            start = time.perf_counter()
            losses.append(float(step(*batch)))
            seconds.append(time.perf_counter() - start)
            if len(losses) == 1:
                grads = torch.cat([_real(w.grad).flatten() for w in weights if w.grad is not None])
            optimizer.step()
            optimizer.zero_grad()
    peak = max((peak_bytes(partial(step, *batch)), optimizer.zero_grad())[0] for batch in batches)
    shown = (w for w in said if not issubclass(w.category, DeprecationWarning))
    texts = logged.texts | {str(w.message)[:60] for w in shown if "memsave" not in str(w.message)}
    times = {"first": sum(seconds[:4]), "steady": sum(min(seconds[i::4]) for i in range(4, 8))}
    return {"peak": peak, "results": (torch.tensor(losses), grads), "texts": texts, **times}


def compare(make: Callable[[], Program], methods: Iterable[str]) -> Iterable[dict[str, Any]]:
    eager = train(make, "eager")
    for method in methods:
        row = {"program": make.__name__, "eager_mib": eager["peak"] >> 20, "method": method}
        try:
            ours = train(make, method, eager["peak"])
        except Exception as error:
            yield row | {"failed": f"{type(error).__name__}: {' '.join(str(error).split())[:130]}"}
            continue
        # Eager is quicker on a heap that has grown, so it is timed on both sides of the method.
        seconds = min(eager["steady"], train(make, "eager")["steady"])
        pairs = zip(ours["results"], eager["results"], strict=True)
        figures = {
            "peak": ours["peak"] / eager["peak"],
            "time": ours["steady"] / seconds,
            "start": (ours["first"] - ours["steady"]) / seconds,
            "error": max(float((a - b).norm() / b.norm()) for a, b in pairs),
            "noise": len(ours["texts"] - eager["texts"]),
        }
        yield row | {name: float(f"{value:.3g}") for name, value in figures.items()}


def main() -> None:
    for name in sys.argv[1:2] or PROGRAMS:
        for row in compare(PROGRAMS[name], sys.argv[2:] or ["step"]):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
