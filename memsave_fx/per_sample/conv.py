"""Two ways to each sample's gradient of a convolution's weight.

`input` and `grad` have two leading dimensions here: the samples, and the images of one sample.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from memsave_fx.ops.conv import Geometry
from memsave_fx.per_sample.rows import add, add_product

ALGORITHMS = ("auto", "unfold", "grouped")
# How many elements are unfolded at once, unless one sample has more.
_CPU_PATCHES, _GPU_PATCHES = 2**20, 2**25


def add_weight_grads(
    rows: Tensor, is_blank: bool, input: Tensor, grad: Tensor, geometry: Geometry, algorithm: str
) -> None:
    if algorithm == "auto":
        algorithm = _leaner(rows, input, grad, geometry)
    (_unfold if algorithm == "unfold" else _grouped)(rows, is_blank, input, grad, geometry)


def _patch_elements(rows: Tensor, input: Tensor, grad: Tensor, geometry: Geometry) -> int:
    """Of one sample."""
    places = input if geometry.transposed else grad
    return places[0, :, 0].numel() * geometry.groups * math.prod(rows.shape[2:])


def _leaner(rows: Tensor, input: Tensor, grad: Tensor, geometry: Geometry) -> str:
    """Both do the same arithmetic, so the one with the smaller copies is the faster too."""
    copies = 2 * (rows[0].numel() + input[0].numel() + grad[0].numel())
    return "unfold" if _patch_elements(rows, input, grad, geometry) <= copies else "grouped"


def _unfold(rows: Tensor, is_blank: bool, input: Tensor, grad: Tensor, geometry: Geometry) -> None:
    """Copies out every patch that the kernel saw, and multiplies by the gradient at its place."""
    limit = _CPU_PATCHES if input.is_cpu else _GPU_PATCHES
    count = max(1, limit // _patch_elements(rows, input, grad, geometry))
    images, places = (grad, input) if geometry.transposed else (input, grad)
    parts = (tensor.split(count) for tensor in (rows, images, places))
    for own_rows, own_images, own_places in zip(*parts, strict=True):
        matrices = len(own_rows) * geometry.groups
        left = own_places.transpose(1, 2).reshape(matrices, rows.size(1) // geometry.groups, -1)
        patches = _patches(own_images, rows.shape[3:], places.shape[3:], geometry)
        add_product(own_rows, is_blank, left, patches.reshape(matrices, -1, left.size(2)).mT)


def _patches(images: Tensor, kernel: torch.Size, places: torch.Size, geometry: Geometry) -> Tensor:
    """A view with the dimensions: sample, channel, `kernel`, image, `places`."""
    if any(geometry.padding):
        images = F.pad(images, [side for side in reversed(geometry.padding) for _ in range(2)])
    sample, image, channel, *steps = images.stride()
    within, between = (
        [step * factor for step, factor in zip(steps, factors, strict=True)]
        for factors in (geometry.dilation, geometry.stride)
    )
    shape = len(images), images.size(2), *kernel, images.size(1), *places
    return images.as_strided(shape, (sample, channel, *within, image, *between))


def _grouped(rows: Tensor, is_blank: bool, input: Tensor, grad: Tensor, geometry: Geometry) -> None:
    """Makes the samples groups of one convolution, as in Rochette, Manoel and Tramel (2019)."""
    input, grad = (tensor.transpose(0, 1).flatten(1, 2) for tensor in (input, grad))
    weight = rows.flatten(0, 1)  # only its shape is read
    if weight.dtype != input.dtype:
        weight = input.new_empty(weight.shape)
    geometry = geometry._replace(groups=len(rows) * geometry.groups)
    wanted = False, True, False
    found = torch.ops.aten.convolution_backward(grad, input, weight, None, *geometry, wanted)[1]
    add(rows, is_blank, found.unflatten(0, rows.shape[:2]))
