"""The training steps that the benchmarks measure.

Every model has random weights, so nothing is downloaded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import heads


@dataclass
class Workload:
    """A model, one batch, and how to turn a call of the model into a scalar loss."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    loss: Callable[[Callable[..., Any]], Tensor]
    blocks: tuple[type, ...] = ()  # what a user would checkpoint by hand
    fused: dict[str, Callable[[Any], Tensor]] = field(default_factory=dict)  # the loss, by peer

    @property
    def device(self) -> torch.device:
        return next(iter((*self.inputs, *self.model.parameters()))).device

    def leaves(self) -> list[Tensor]:
        return [t for t in (*self.model.parameters(), *self.inputs) if t.requires_grad]


def classifier(model: nn.Module, x: Tensor, blocks: tuple[type, ...] = ()) -> Workload:
    labels = torch.randint(10, (len(x),))
    return Workload(model, (x,), lambda run: F.cross_entropy(run(x), labels), blocks)


def vision(name: str, batch: int, trained: str, size: int = 224) -> Workload:
    """`trained` is "all" (the parameters), "both" (the input too), "no-conv" (both, but for the
    convolutions' weights) or "input" (alone, in eval mode).
    """
    from torchvision import models

    model = models.get_model(name)
    for module in model.modules():
        if isinstance(module, models.resnet.Bottleneck):
            nn.init.constant_(module.bn3.weight, 0.1)  # at 1, depth makes rounding errors explode
    if trained == "input":
        model.eval().requires_grad_(False)
    if trained == "no-conv":
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.requires_grad_(False)
    x = torch.randn(batch, 3, size, size, requires_grad=trained != "all")
    blocks = (models.resnet.Bottleneck, models.resnet.BasicBlock, models.efficientnet.MBConv)
    return classifier(model, x, blocks)


def vit() -> Workload:
    from torchvision.models.vision_transformer import EncoderBlock, VisionTransformer

    model = VisionTransformer(224, 16, num_layers=12, num_heads=6, hidden_dim=384, mlp_dim=1536)
    nn.init.normal_(model.heads.head.weight, std=0.02)  # zeros by default: no gradient would flow
    return classifier(model, torch.randn(16, 3, 224, 224), (EncoderBlock,))


class DoubleConv(nn.Sequential):
    def __init__(self, inner: int, outer: int) -> None:
        layers: list[nn.Module] = []
        for width in (inner, outer):
            layers += [nn.Conv2d(width, outer, 3, padding=1), nn.BatchNorm2d(outer), nn.ReLU(True)]
        super().__init__(*layers)


class UNet(nn.Module):
    """Long skip connections: no single tensor separates its first half from its second."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.down = nn.ModuleList(DoubleConv(a, b) for a, b in pairwise((3, *widths)))
        rising = widths[::-1]
        self.up = nn.ModuleList(DoubleConv(a + b, b) for a, b in pairwise(rising))
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), skips.pop()], 1))
        return self.head(x)


def unet() -> Workload:
    x, labels = torch.randn(8, 3, 128, 128), torch.randint(2, (8, 128, 128))
    return Workload(UNet(), (x,), lambda run: F.cross_entropy(run(x), labels), (DoubleConv,))


class CovarianceLayer(nn.Module):
    """One conv + ReLU layer of an infinitely wide CNN, acting on patch covariances."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.weight_variance = nn.Parameter(torch.tensor(2.0))
        self.bias_variance = nn.Parameter(torch.tensor(0.1))

    def blur(self, t: Tensor, padding: int) -> Tensor:
        box = torch.ones(1, 1, self.size, self.size, device=t.device)
        box = box * (self.weight_variance / self.size**2)
        return F.conv2d(t, box, padding=padding) + self.bias_variance

    def forward(self, cross: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        n = own.shape[0]
        cross = self.blur(cross, self.size // 2).view(n, n, 28, 28)
        own = self.blur(own, self.size // 2)
        product = own * own.view(1, n, 28, 28) + 1e-30
        cosine = (cross * (1 / (product.sqrt() + 1e-6))).clamp(-1 + 1e-6, 1 - 1e-6)
        sine = (product - cross**2).clamp(min=1e-6).sqrt()
        cross = (sine + (math.pi - cosine.acos()) * cross) / (2 * math.pi)
        own = own / 2
        diagonal = torch.eye(n, device=own.device)[:, :, None, None]
        cross = (1 - diagonal) * cross + diagonal * own
        return cross.view(n * n, 1, 28, 28), own


class CovarianceNet(nn.Module):
    """The n x n kernel matrix of a 7-layer CNN Gaussian process, trainable in its variances."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(CovarianceLayer(7) for _ in range(7))
        self.readout = CovarianceLayer(28)

    def forward(self, x: Tensor) -> Tensor:
        n = x.shape[0]
        cross, own = (x * x.view(1, n, 28, 28)).view(n * n, 1, 28, 28), x * x
        for layer in self.layers:
            cross, own = layer(cross, own)
        return self.readout.blur(cross, 0).view(n, n)


def nngp(samples: int = 100) -> Workload:
    x = torch.rand(samples, 1, 28, 28)
    return Workload(CovarianceNet(), (x,), lambda run: run(x).square().mean(), (CovarianceLayer,))


def plain_gamma(z: Tensor) -> Tensor:
    return z.lgamma().exp()


def branching_gamma(z: Tensor) -> Tensor:
    """Branches on a tensor's value, which no tracer can capture."""
    if z < 0.01:
        return math.pi / ((math.pi * z).sin() * plain_gamma(1 - z))
    return plain_gamma(z)


class FractionalSELU(nn.Module):
    """A trainable fractional derivative of SELU, made continuous: some 25 elementwise ops."""

    def __init__(self, gamma: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gamma = gamma
        self.raw_order = nn.Parameter(torch.tensor(-1.0))

    def forward(self, x: Tensor) -> Tensor:
        order = 0.1 + 1.8 * self.raw_order.sigmoid()
        power = torch.where(x > 0, x + 1, 1.0) ** (1 - order)
        above = 1.05 * (power - 1) / self.gamma(2 - order)
        rest = torch.where(x <= 0, x, 0.0)
        series = 0.0
        for k in range(3):
            term = ((rest - k).exp() - math.exp(-k)) * self.gamma(1 + order)
            series = series + term / (math.factorial(k) * self.gamma(1 - k + order)) * (-1) ** k
        return torch.where(x > 0, above, 1.76 * 0.9**-order * series)


def resnet18_cifar(activation: Callable[[], nn.Module]) -> Workload:
    from torchvision import models

    model = models.resnet18(num_classes=10)
    model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
    for module in list(model.modules()):
        if hasattr(module, "relu"):
            module.relu = activation()
    return classifier(model, torch.randn(64, 3, 32, 32), (FractionalSELU,))


def own_loss(model: nn.Module, blocks: tuple[type, ...], tokens: Tensor) -> Workload:
    """A Transformers language model, which computes its loss itself."""
    fused = {"linear-ce": partial(heads.linear_cross_entropy, tokens)}
    return Workload(
        model, (tokens,), lambda run: run(input_ids=tokens, labels=tokens).loss, blocks, fused
    )


def language_model(family: str, lora: bool) -> Workload:
    import transformers as hf

    if family == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False))
        blocks, adapted = (type(model.transformer.h[0]),), ["c_attn"]
    else:
        config = hf.LlamaConfig(
            hidden_size=512, intermediate_size=1408, num_hidden_layers=8, num_attention_heads=8,
            vocab_size=32000, use_cache=False,
        )  # fmt: skip
        model = hf.LlamaForCausalLM(config)
        blocks, adapted = (type(model.model.layers[0]),), ["q_proj", "v_proj"]
    if lora:
        import peft

        adapter = peft.LoraConfig(r=8, target_modules=adapted, init_lora_weights=False)
        model = peft.get_peft_model(model, adapter)
    return own_loss(model.train(), blocks, torch.randint(32000, (4, 512)))


def per_sample_cnn() -> Workload:
    """The MNIST-sized CNN whose per-sample gradients are wanted."""
    layers: list[nn.Module] = []
    for inner, outer, pad in ((1, 128, 0), (128, 256, 1), (256, 64, 0), (64, 32, 0)):
        layers += [nn.Conv2d(inner, outer, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, pad)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 10))
    return classifier(model, torch.randn(64, 1, 28, 28))


class Block(nn.Module):
    """A transformer's, from the layers that every library of per-sample gradients knows."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out, wide = nn.Linear(width, width), 4 * width
        layers = nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width)
        self.mlp = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.mix(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def per_sample_transformer() -> Workload:
    """A classifier of 128 tokens, with four layers."""
    pool = nn.AdaptiveAvgPool2d((1, None)), nn.Flatten(), nn.Linear(256, 10)
    model = nn.Sequential(nn.Embedding(4000, 256), *(Block(256) for _ in range(4)), *pool)
    return classifier(model, torch.randint(4000, (64, 128)))


MODELS: dict[str, Callable[[], Workload]] = {
    "resnet101": lambda: vision("resnet101", 16, "all"),
    "resnet101-no-conv": lambda: vision("resnet101", 16, "no-conv"),
    "resnet101-input": lambda: vision("resnet101", 16, "input"),
    "vgg16-input": lambda: vision("vgg16", 8, "input"),
    "efficientnet": lambda: vision("efficientnet_b0", 16, "all"),
    "resnet18-small": lambda: vision("resnet18", 2, "all", size=32),
    "vit": vit,
    "unet": unet,
    "nngp": nngp,
    "relu-resnet18": lambda: resnet18_cifar(nn.ReLU),
    "fractional": lambda: resnet18_cifar(lambda: FractionalSELU(plain_gamma)),
    "fractional-branching": lambda: resnet18_cifar(lambda: FractionalSELU(branching_gamma)),
    "gpt2": lambda: language_model("gpt2", lora=False),
    "llama-lora": lambda: language_model("llama", lora=True),
}
