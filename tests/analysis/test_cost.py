"""What the planner takes a kernel to cost."""

import pytest
from torch import fx, nn

from memsave_fx.analysis.observe import observe
from tests.helpers import image


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("groups", [1, 64])
def test_backward_of_a_convolution_costs_about_two_forwards(kind, groups):
    model = fx.symbolic_trace(nn.Sequential(kind(64, 64, 5, groups=groups)))
    costs = {k.name: k.cost for k in observe(model, [image(8, 64, 32, 32)]).kernels}
    assert 1.5 < costs["convolution_backward"] / costs["convolution"] <= 2
