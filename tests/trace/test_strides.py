"""The analysis sees the layouts of a real run, as they decide which copies are made."""

import pytest
import torch
import torch.nn.functional as F

from memsave_fx.trace.fake import pretend
from memsave_fx.trace.recorder import Recorder

CALLS = {
    "view": lambda x: x[:1].flatten(2).view(1, 4, 6, 6),
    "layer_norm": lambda x: F.layer_norm(x, (6,)),
    "rms_norm": lambda x: F.rms_norm(x, (6,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1),
    "gelu": F.gelu,
    "silu": F.silu,
    "conv": lambda x: F.conv2d(x, torch.ones(4, 4, 1, 1)),
    "max_pool": lambda x: F.max_pool2d(x, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: F.pad(x, (1, 1)),
    "cat": lambda x: torch.cat([x, x], 1),
    "cumsum": lambda x: x.cumsum(2),
}
ORDERS = [(0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)]


def strides(call, order, grad_order):
    def laid_out(shape, order):
        return torch.empty_permuted(shape, order).zero_()

    x = laid_out((2, 4, 6, 6), order).requires_grad_()
    y = call(x)
    return y.stride(), torch.autograd.grad(y, x, laid_out(y.shape, grad_order))[0].stride()


@pytest.mark.parametrize("name", CALLS)
def test_fake_results_lie_as_real_ones_do(name):
    cases = [(CALLS[name], order, grad_order) for order in ORDERS for grad_order in ORDERS]
    if name == "view":
        del cases[6:]
    with pretend(None, None), Recorder():
        found = [strides(*case) for case in cases]
    assert found == [strides(*case) for case in cases]
