"""Which nodes are swapped, and what that saves."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from tests.helpers import Net, frozen, frozen_cnn, image, step_peak

aten = torch.ops.aten

SPELLINGS = {
    "relu_bitmask": [
        *(nn.ReLU(), nn.ReLU(inplace=True), F.relu, F.relu_, torch.relu, torch.relu_),
        *(lambda x: x.relu(), lambda x: x.relu_(), lambda x: F.relu(input=x, inplace=True)),
        aten.relu.default,
    ],
    "relu6_bitmask": [F.relu6, lambda x: F.relu6(x, True)],
    "hardtanh_bitmask": [nn.ReLU6(True), nn.Hardtanh(), lambda x: F.hardtanh_(x, -2.0, 0.5)],
    "leaky_relu_bitmask": [nn.LeakyReLU(0.2, True), F.leaky_relu_],
    "clamp_bitmask": [
        *(lambda x: x.clamp(-1, 1), lambda x: x.clip_(max=1), lambda x: torch.clip(x, min=0)),
        *(lambda x: x.clamp_min_(0), lambda x: torch.clamp_max(x, 0.5)),
    ],
    "dropout_bitmask": [
        *(nn.Dropout(), nn.Dropout(0.2, inplace=True), F.dropout),
        *(lambda x: torch.dropout(x, 0.3, train=True), lambda x: torch.dropout_(x, 0.3, True)),
    ],
    "max_pool1d": [lambda x: torch.max_pool1d(x[0], 3, 2), lambda x: F.max_pool1d(x[0], 2)],
    "max_pool2d": [nn.MaxPool2d(3, 2, 1, ceil_mode=True), lambda x: torch.max_pool2d(x, 2)],
    "max_pool3d": [nn.MaxPool3d(2)],
    "avg_pool1d": [lambda x: torch.avg_pool1d(x[0], 3)],
    "avg_pool3d": [nn.AvgPool3d(2)],
    "adaptive_avg_pool1d": [lambda x: F.adaptive_avg_pool1d(x[0], 4)],
    "adaptive_avg_pool2d": [nn.AdaptiveAvgPool2d((5, None))],
    "adaptive_avg_pool3d": [nn.AdaptiveAvgPool3d(2)],
    "pad": [nn.ReflectionPad2d(2), nn.ReplicationPad3d(1)],
    "batch_norm": [
        nn.BatchNorm2d(3).eval(),
        nn.BatchNorm2d(3, affine=False).eval(),
        nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(3).eval()),
        nn.Sequential(nn.Unflatten(3, (3, 7)), nn.BatchNorm3d(3).eval()),
        lambda x: torch.batch_norm(
            x, None, None, torch.zeros(3), torch.ones(3), False, 0, 0.1, True
        ),
    ],
    "conv1d": [nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 6, 3, groups=3, dilation=2))],
    "conv2d": [
        nn.Conv2d(3, 3, 3, padding="same", padding_mode=mode)
        for mode in ("zeros", "reflect", "replicate", "circular")
    ],
    "conv3d": [nn.Conv3d(4, 2, 2, padding="valid")],
    "conv_transpose1d": [nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(3, 2, 3, 2, 1, 1))],
    "conv_transpose2d": [nn.ConvTranspose2d(3, 3, 3, groups=3, dilation=2)],
    "conv_transpose3d": [nn.ConvTranspose3d(4, 2, 2)],
}


@pytest.mark.parametrize(
    ("name", "op"), [(name, op) for name, spellings in SPELLINGS.items() for op in spellings]
)
def test_every_spelling_is_swapped(way, name, op):
    way.check(frozen(Net(lambda m, x: m.op(x * 2) * 2, op=op)), image(), swaps={name})


LEFT_ALONE = {
    "a trained convolution holds the output": nn.Sequential(nn.ReLU(), nn.Conv2d(3, 3, 1)),
    "the output is a result": nn.ReLU(),
    "batch statistics": frozen(nn.BatchNorm2d(3, track_running_stats=False).eval()),
    "a trained norm": nn.BatchNorm2d(3).eval(),
    "dropout in eval mode": nn.Dropout().eval(),
    "constant padding": nn.ZeroPad2d(1),
    "a mean": nn.AdaptiveAvgPool2d(1),
    "no autocast": frozen(nn.Linear(21, 3)),
    "tensor bounds": lambda x: x.clamp(min=x.mean()),
    "another holder": lambda x: F.leaky_relu(x) + x.sin(),
}


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_no_swap_where_nothing_is_freed(way, case):
    way.check(Net(lambda m, x: m.op(x * 2), op=LEFT_ALONE[case]), image())
    assert way.swaps == set()


def test_no_swap_for_a_storage_that_the_caller_holds(way):
    way.check(frozen(nn.Sequential(nn.Conv2d(3, 3, 1))), image())
    assert way.swaps == set()


def test_mask_is_not_made_if_the_peak_comes_before_its_storage_goes(way):
    def body(self, x):
        y = (x * 2).relu()
        return (y.detach().repeat(16, 1, 1, 1).sum() + y).sum()

    way.check(Net(body), image())
    assert way.swaps == set()


def test_frozen_cnn_needs_less_memory(way):
    model, x = frozen_cnn(), image(8, 3, 64, 64)
    assert step_peak(way(model, x), model, x) < 0.85 * step_peak(model, model, x)


@pytest.mark.parametrize(("trained", "most"), [(False, 0.4), (True, 1.0)])
@pytest.mark.slow
def test_resnet_from_the_first_step_on(way, trained, most):
    model = torchvision.models.resnet34().train(trained).requires_grad_(trained)
    x = image(2, 3, 224, 224)
    model.maxpool, model.conv1.stride = nn.Identity(), (4, 4)
    assert step_peak(way(model, x), model, x) <= most * step_peak(model, model, x)
