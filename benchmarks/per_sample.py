"""Peak memory, time and error of per-sample gradients, and of their clipped sum, at batch 64.

    python -m benchmarks.per_sample [METHOD ...] [--model transformer]

The peers come with: pip install opacus backpack-for-pytorch

Peak includes the result itself. Time is the median ratio to one ordinary forward + backward.
Error is against a loop over the samples.
"""

from __future__ import annotations

import argparse
import copy
import json
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import memsave_fx
from benchmarks.measure import add_arguments, seconds
from benchmarks.workloads import per_sample_cnn, per_sample_transformer
from memsave_fx.meter import peak_bytes

Grads = dict[str, Tensor]
MODELS = {"cnn": per_sample_cnn, "transformer": per_sample_transformer}
CLIP = 0.1


def loop(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    names, weights = zip(*model.named_parameters(), strict=True)
    losses = (F.cross_entropy(model(a[None]), b[None]) for a, b in zip(x, y, strict=True))
    rows = [torch.autograd.grad(loss, weights) for loss in losses]
    return dict(zip(names, map(torch.stack, zip(*rows, strict=True)), strict=True))


def memsave(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    return memsave_fx.per_sample_grads(model, F.cross_entropy, x, y)


def func(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    def loss(weights: Grads, a: Tensor, b: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, a[None]), b[None])

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(weights, x, y)


def backpack(model: nn.Module, x: Tensor, y: Tensor, save_memory: bool = False) -> Grads:
    import backpack as bp
    from backpack.core.derivatives.convnd import weight_jac_t_save_memory

    loss = F.cross_entropy(bp.extend(model)(x), y, reduction="sum")
    with weight_jac_t_save_memory(save_memory), bp.backpack(bp.extensions.BatchGrad()):
        loss.backward()
    return {name: weight.grad_batch for name, weight in model.named_parameters()}


def opacus(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    from opacus import GradSampleModule

    F.cross_entropy(GradSampleModule(model, loss_reduction="sum")(x), y, reduction="sum").backward()
    return {name: weight.grad_sample for name, weight in model.named_parameters()}


def clipped(grads: Grads) -> Grads:
    norms = torch.stack([rows.flatten(1).norm(dim=1) for rows in grads.values()]).norm(dim=0)
    scales = (CLIP / norms).clamp(max=1)
    return {name: torch.tensordot(scales, rows, 1) for name, rows in grads.items()}


def stats(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    return memsave_fx.per_sample_stats(model, F.cross_entropy, x, y, clip=CLIP).clipped_sum


def ghost(model: nn.Module, x: Tensor, y: Tensor) -> Grads:
    """Opacus's ghost clipping, which takes the norms in one backward and the sum in a second."""
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping

    run = GradSampleModuleFastGradientClipping(model, loss_reduction="sum", max_grad_norm=CLIP)
    losses = F.cross_entropy(run(x), y, reduction="none")
    DPTensorFastGradientClipping(run, torch.optim.SGD(model.parameters()), losses, "sum").backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def ordinary(model: nn.Module, x: Tensor, y: Tensor) -> None:
    F.cross_entropy(model(x), y).backward()


METHODS: dict[str, Callable[[nn.Module, Tensor, Tensor], Grads]] = {
    "memsave": memsave,
    "loop": loop,
    "func": func,
    "backpack": backpack,
    "backpack-save-memory": partial(backpack, save_memory=True),
    "opacus": opacus,
    "stats": stats,
    "ghost": ghost,
}


def compare(model: str, methods: list[str], repeats: int, device: str) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    with torch.device(device):
        load = MODELS[model]()
        x, y = load.inputs[0], torch.randint(10, (len(load.inputs[0]),))
    each = loop(load.model, x, y)

    def row(name: str) -> dict[str, Any]:
        # The peers leave hooks on a model, so each of their calls gets a copy.
        kept = copy.deepcopy(load.model)

        def call(method: Callable[..., Any]) -> Callable[[], Any]:
            given = kept if method in (memsave, stats) else copy.deepcopy(load.model)
            return partial(method, given, x, y)

        method = METHODS[name]
        found, expected = call(method)(), clipped(each) if method in (stats, ghost) else each
        error = torch.stack([(found[k] - v).norm() / v.norm() for k, v in expected.items()]).max()
        peak = peak_bytes(call(method), device)
        ratios = [
            seconds(call(method), x.device) / seconds(call(ordinary), x.device)
            for _ in range(repeats)
        ]
        return {
            "method": name,
            "peak_mib": round(peak / 2**20),
            "time": round(statistics.median(ratios), 2) if ratios else None,
            "error": float(f"{error:.1e}"),
        }

    for name in methods:
        try:
            yield row(name)
        except ImportError as error:
            yield {"method": name, "skipped": str(error)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("methods", nargs="*", help=f"of: {', '.join(METHODS)}")
    parser.add_argument("--model", choices=MODELS, default="cnn")
    add_arguments(parser)
    args = parser.parse_args()
    if unknown := set(args.methods) - set(METHODS):
        parser.error(f"unknown: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    for result in compare(args.model, args.methods or list(METHODS), args.repeats, args.device):
        print(json.dumps(result))
