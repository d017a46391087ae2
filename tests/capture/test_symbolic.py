"""What symbolic tracing would get silently wrong is either recorded or left opaque."""

import copy
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import memsave_fx
from memsave_fx import CaptureError
from memsave_fx.runtime.tape import Taped, call_module
from tests.helpers import Net, assert_same, frozen_cnn, image, step

LOG = []


def opaque(lean):
    called = (node.target for node in lean.graph.nodes if node.op == "call_module")
    return [name for name in called if not _is_replayed_function(lean.get_submodule(name))]


def _is_replayed_function(module):
    return isinstance(module, Taped) and module.function is not call_module


def branches_on_value(self, x):
    return x * 2 if x.sum() > 0 else x * 3


def branches_on_shape(self, x):
    return x * 2 if x.shape[0] > 2 else x * 3


def catches_the_error(self, x):
    try:
        return x * 2 if x.abs().sum() > 0 else x
    except Exception:
        return x * 3


def checks_type(self, x):
    y = x + 1
    return y * 2 if isinstance(y, torch.Tensor) else y * 3


def checks_dtype(self, x):
    return x * 2 if x.dtype is torch.float32 else x * 3


def checks_attribute(self, x):
    return x * 2 if hasattr(x, "weights") else x * 3


def counts_calls(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x * self.calls


def stores_activation(self, x):
    self.last = x.detach()
    return x * 2


def assigns_data(self, x):
    y = x * 2
    y.data = y.data.round()
    return y


def accumulates_on_legacy_tensor(self, x):
    return x * torch.Tensor([1.0]).add_(1)


def uses_numpy(self, x):
    return x * float(x.detach().numpy().mean())


def selects_by_mask(self, x):
    return x * len(x[x > 0])


def asserts_on_values(self, x):
    assert torch.isfinite(x).all()
    return x * 2


def loops_on_values(self, x):
    while not x.abs().max() < 1:
        x = x / 2
    return x


def hooks_saved_tensors(self, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.round, lambda t: t):
        return x.sin()


def checkpoints_a_closure(self, x):
    y = x.cos()
    return checkpoint(lambda t: t * y, x, use_reentrant=False)


def defines_a_function(self, x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x)
        backward = staticmethod(lambda ctx, grad: -grad)

    return Reverse.apply(x)


UNFAITHFUL = [
    *(branches_on_value, branches_on_shape, catches_the_error, checks_type, checks_dtype),
    *(checks_attribute, counts_calls, stores_activation, assigns_data, uses_numpy),
    *(accumulates_on_legacy_tensor, selects_by_mask, asserts_on_values, loops_on_values),
    *(hooks_saved_tensors, checkpoints_a_closure, defines_a_function),
]


@pytest.mark.parametrize("body", UNFAITHFUL, ids=lambda body: body.__name__)
def test_unfaithful_submodule_stays_opaque_and_the_rest_is_rewritten(rewrite, body):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), Net(body), frozen_cnn())
    lean = rewrite.check(model, image(), swaps={"relu_bitmask", "conv2d"})
    assert opaque(lean) == ["1"]


@pytest.mark.parametrize("body", UNFAITHFUL, ids=lambda body: body.__name__)
def test_unfaithful_root_raises_with_the_users_line(body):
    model = Net(body)
    before = dict(vars(model))
    with pytest.raises(CaptureError, match=r'(test_symbolic|helpers)\.py:\d+.*backend="memsave"'):
        memsave_fx.rewrite(model, (nn.Parameter(image()),))
    assert vars(model) == before


def test_error_names_the_line_of_the_branch():
    line = branches_on_value.__code__.co_firstlineno + 1
    with pytest.raises(CaptureError, match=rf"branches on .*test_symbolic\.py:{line}\b"):
        memsave_fx.rewrite(Net(branches_on_value), (image(),))


class Logs(nn.Module):
    def forward(self, x):
        LOG.append(x.shape)
        return x * random.random()


def test_global_side_effects_and_python_randomness_happen_once_a_call():
    LOG.clear()
    model, x, state = nn.Sequential(Logs(), frozen_cnn()), image(), random.getstate()
    lean = memsave_fx.rewrite(model, (x,))
    assert LOG == []
    assert random.getstate() == state
    found = [lean(x), lean(x)]
    assert len(LOG) == 2
    random.setstate(state)
    assert_same(found, [model(x), model(x)])


class Router(nn.Module):
    penalty = None

    def forward(self, x):
        self.penalty = x.square().mean()
        return x * 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Router()

    def forward(self, x):
        x = self.router(x)
        return x if self.router.penalty is None else x + self.router.penalty


def test_module_that_reads_what_an_opaque_one_stores_is_opaque_too(rewrite):
    lean = rewrite.check(nn.Sequential(Block(), frozen_cnn()), image(), swaps={"relu_bitmask"})
    assert opaque(lean) == ["0"]


class Collects(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.features = nn.Conv2d(3, 3, 1), []
        self.conv.register_forward_hook(lambda m, args, output: self.features.append(output))

    def forward(self, x):
        self.features.clear()
        return self.conv(x) + sum(self.features)


def test_reading_what_a_hook_collects_is_never_silently_wrong():
    with pytest.raises(CaptureError, match="`features`"):
        memsave_fx.rewrite(Collects(), (image(),))(image())


class Appends(nn.Module):
    def forward(self, x, terms):
        terms.append(x * 2 if x.sum() > 0 else x)
        return x


def test_list_that_an_opaque_module_fills_is_not_traced_as_empty(rewrite):
    def body(self, x):
        terms = []
        return self.appends(x, terms) + sum(terms)

    model = nn.Sequential(Net(body, appends=Appends()), frozen_cnn())
    assert opaque(rewrite.check(model, image())) == ["0"]


def test_augmented_assignment_to_a_size_leaves_its_other_name(rewrite):
    def body(self, x):
        rows = total = x.size(0)
        total += 1
        return x * total + rows

    assert opaque(rewrite.check(Net(body), image())) == []


def test_attribute_is_read_before_a_later_inplace_op(rewrite):
    def body(self, x):
        y = x * 2
        shape = y.shape
        y.unsqueeze_(0)
        return y.view(shape)

    rewrite.check(Net(body), image())


def test_sizes_may_be_passed_one_by_one(rewrite):
    def body(self, x):
        n = x.size(0)
        return self.token.expand(n, -1) + torch.ones(n, 3) + torch.eye(n)[:, :3] + x.mean((2, 3))

    model, x = Net(body, token=nn.Parameter(torch.randn(1, 3))), image(7, 3, 4, 4)
    assert_same(step(rewrite.check(model, image()), model, [x]), step(model, model, [x]))


def test_type_of_an_input_is_known(rewrite):
    body = lambda _, x: torch.relu(x) if isinstance(x, torch.Tensor) else x[0]
    assert opaque(rewrite.check(Net(body), image())) == []


def test_members_may_have_the_names_of_a_graph_modules_own(rewrite):
    body = lambda m, x: m.code(x * m.graph) + m.meta
    rewrite.check(Net(body, code=frozen_cnn(), graph=torch.randn(21), meta=torch.ones(1)), image())


def test_tensors_outside_the_module_get_their_gradients(rewrite):
    scale = torch.randn(21, requires_grad=True)
    model, x = Net(lambda _, x: (x * scale).relu() * 2), image()
    lean = rewrite(model, x)
    assert scale.grad is None
    assert_same(*(torch.autograd.grad(run(x).sum(), scale) for run in (lean, model)))


def test_tensor_hook_fires_once_a_step():
    seen = []

    def body(self, x):
        y = x * 2
        y.register_hook(lambda grad: seen.append(grad.shape))
        return y.relu() * 2

    memsave_fx.rewrite(Net(body), (image(),))(image()).sum().backward()
    assert len(seen) == 1


Pair = namedtuple("Pair", "first second")


@dataclass
class Box:
    value: torch.Tensor


class Structured(nn.Module):
    def forward(self, batch, box, scale=1.0, mask=None):
        x = (batch["a"] + batch["b"][0] + box.value).relu() * scale
        x = x if mask is None else x * mask
        return OrderedDict(pair=Pair(x, 3), items=[x + 1, None]), Box(x)


def test_structured_arguments_and_results():
    model, x = Structured(), image()
    args = {"a": x, "b": [x * 2]}, Box(x * 3)
    lean = memsave_fx.rewrite(model, args)
    for kwargs in ({}, {"scale": 2.0}, {"mask": x > 0}):
        (found, box), (expected, expected_box) = lean(*args, **kwargs), model(*args, **kwargs)
        assert (type(found), type(found["pair"]), type(box)) == (OrderedDict, Pair, Box)
        assert_same((found, box.value), (expected, expected_box.value))


def test_batch_norm_as_the_root_still_checks_its_input(rewrite):
    lean = rewrite.check(nn.BatchNorm2d(3), image())
    with pytest.raises(ValueError, match="expected 4D input"):
        lean(image(4, 3, 5))


def test_torchs_own_untraceable_layers(rewrite):
    body = lambda m, x: F.relu6(m.lstm(m.encoder(x))[0] * 2) * 2
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Net(body, encoder=encoder, lstm=nn.LSTM(8, 8))
    assert "lstm" in opaque(rewrite.check(model, image(4, 5, 8), swaps={"relu6_bitmask"}))


@pytest.mark.parametrize("name", ["mobilenet_v2", "squeezenet1_1", "shufflenet_v2_x0_5"])
def test_torchvision_models(rewrite, name):
    model = torchvision.models.get_model(name).requires_grad_(False)
    eager, x = copy.deepcopy(model), image(2, 3, 64, 64)
    lean = rewrite(model, x)
    assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    assert "conv2d" in rewrite.swaps
    assert opaque(lean) == []
