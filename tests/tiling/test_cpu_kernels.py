"""`where` in integer arithmetic gives torch's very bits."""

import pytest
import torch

from memsave_fx.tiling.cpu_kernels import Where

ODD = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, 3e38, -1.5])


def odd(*shape):
    return ODD[torch.randint(len(ODD), shape)]


@pytest.mark.parametrize("shapes", [((9, 7), (9, 7)), ((9, 7), ()), ((), (9, 7)), ((9, 1), (7,))])
@pytest.mark.parametrize("create_graph", [False, True])
def test_infinities_nans_and_signed_zeros_stay_on_their_side(shapes, create_graph):
    def bits(where):
        output = where(condition, *choices)
        found = output, *torch.autograd.grad(output, choices, grad, create_graph=create_graph)
        return [tensor.detach().nan_to_num(7.0).view(torch.int32).tolist() for tensor in found]

    condition, grad = (torch.rand(7, 9) > 0.5).t(), odd(9, 7)
    choices = [odd(*shape).requires_grad_() for shape in shapes]
    assert bits(lambda *args: Where.apply(*args, False)) == bits(torch.where)
