"""What the planner takes a kernel to cost."""

import pytest
from torch import nn

from memsave_fx.devices.speeds import CPU
from tests.helpers import image, trace_of


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 64])
def test_backward_of_a_convolution_costs_about_two_forwards(kind, groups):
    trace = trace_of(nn.Sequential(kind(64, 64, 5, groups=groups)), image(8, 64, 32, 32))
    costs = {kernel.name: CPU.time(kernel) for kernel in trace.kernels}
    assert 1.5 < costs["convolution_backward"] / costs["convolution"] <= 2
