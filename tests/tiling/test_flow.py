"""Every loop that the analysis accepts gives eager's results, on PyTorch's own samples."""

import os
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from memsave_fx.tiling.calls import trace_function
from memsave_fx.tiling.loop import find_loop, loops_through
from memsave_fx.tiling.tiles import TileLoop
from tests.helpers import fresh, loss_of

NAMES = """
    add addmm amax baddbmm bmm cat clamp constant_pad_nd cumsum expand flip gather lerp log_softmax
    logsumexp masked_fill matmul max mean mm permute pow reshape select softmax split squeeze stack
    sum t transpose unbind unsqueeze var_mean view where linalg.vector_norm __getitem__
    nn.functional.adaptive_avg_pool2d nn.functional.avg_pool2d nn.functional.avg_pool3d
    nn.functional.batch_norm nn.functional.binary_cross_entropy_with_logits nn.functional.conv1d
    nn.functional.conv2d nn.functional.conv_transpose2d nn.functional.cross_entropy
    nn.functional.embedding nn.functional.glu nn.functional.group_norm nn.functional.huber_loss
    nn.functional.kl_div nn.functional.layer_norm nn.functional.linear nn.functional.max_pool2d
    nn.functional.mse_loss nn.functional.nll_loss nn.functional.normalize nn.functional.prelu
    nn.functional.rms_norm nn.functional.upsample_bilinear
"""
EVERY_OP = "EVERY_OP" in os.environ  # takes some minutes
OF_EVERYTHING = ("reduction_no_dim", "unbiased")  # variants that leave no dimension to tile
# Eager itself refuses these, on dense copies of their inputs or with our loss.
UNFIT = ("sparse_sampled_addmm", "sparse_mm_reduce", "as_strided_partial_views", "linalg_eig")
OPS = [
    op
    for op in op_db
    if (op.name in NAMES.split() and op.variant_test_name not in OF_EVERYTHING)
    or (EVERY_OP and op.supports_autograd and op.formatted_name not in UNFIT)
]


def results(function, inputs):
    inputs = fresh(inputs)
    output = function(*inputs)
    if torch.is_tensor(loss := loss_of(output)):
        loss.real.backward()
    return tree_leaves(output), [tensor.grad for tensor in inputs]


def check_loops(function, inputs):
    """Runs each loop a row at a time, and returns the ops in their bodies."""
    expected, trace, tiled = results(function, inputs), trace_function(function, inputs), set()
    seeds = [v for op in trace.ops for v in op.results if not v.base][:3] if trace else []
    for loop in (loop for seed in seeds for loop in loops_through(trace.ops, 0, seed)):
        schedule = TileLoop(loop, max(1, loop.size // 5))
        found = results(lambda *inputs, s=schedule: trace.run(s.run, inputs), inputs)
        torch.testing.assert_close(found, expected, equal_nan=True)
        tiled.update(op.func.overloadpacket.__name__ for op in loop.body)
    return tiled


@pytest.mark.parametrize("info", OPS, ids=lambda info: info.formatted_name)
def test_torchs_samples(info):
    tiled = set()
    if torch.float64 not in info.supported_backward_dtypes("cpu"):
        pytest.skip("has no float64 gradient")
    samples = list(islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 200))
    for sample in samples[:: 1 + len(samples) // 12]:
        call = sample.input, sample.args, sample.kwargs
        tensors = [leaf for leaf in tree_leaves(call) if torch.is_tensor(leaf)]

        def function(*inputs, call=call):
            # Ops on both sides make a loop run through views too.
            supply = (t * 1 if t.is_floating_point() else t for t in inputs)
            first, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(supply), call)
            outputs = tree_leaves(info.op(first, *args, **kwargs))
            return [output * 2 for output in outputs if torch.is_tensor(output)]

        tiled |= check_loops(function, tensors)
    assert EVERY_OP or tiled - {"mul"}


def relu_through_a_view(x, y):
    z = x * y
    z[:2].relu_()
    return z.sin()


def clamp_unseen_by_autograd(x, y):
    z = x * y
    with torch.no_grad():
        z.clamp_(-0.5, 0.5)
    return z.sin()


def assign_data(x, y):
    z = x * y
    z.data = z.data.sign()
    return z.sin()


def hooked(x, y):
    z = x * y
    z.register_hook(lambda grad: 2 * grad)
    return z.sin()


def normalised(x):
    return F.batch_norm(x, None, None, training=True)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


@pytest.mark.parametrize(
    "function",
    [
        relu_through_a_view,
        clamp_unseen_by_autograd,
        assign_data,
        hooked,
        lambda x, y: Reversed.apply(x * y).sin(),
        lambda x, y: (x * y).detach_().sin() * x,
        lambda x, y: (x * y) * torch.rand_like(x),
        lambda x, y: F.dropout(x * y),
        lambda x, y: (x * y)[x > 0],
        lambda x, y: torch.autograd.grad((x * y).sin().sum(), x, create_graph=True)[0],
        lambda x, y: x.detach().mul_(2) * y,
    ],
)
def test_code_that_is_more_than_its_kernels_has_no_trace(function):
    inputs = [torch.randn(6, 4, requires_grad=True) for _ in range(2)]
    assert trace_function(function, inputs) is None


@pytest.mark.parametrize(
    ("function", "inside", "outside"),
    [
        (lambda x, y: (x * y)[:, 1:].exp().view(-1, 5).sum(), {"slice", "view", "sum"}, set()),
        (lambda x, y: (x * y)[1:-1, :-1].exp().sum((0, 1)), {"slice", "sum"}, set()),
        (lambda x, y: (z := x * y)[1:] - z[:-1], {"sub"}, set()),
        (lambda x, y: (z := x * y) - z.mean(), {"sum"}, {"sub"}),
        (lambda x, y: (z := x * y) * z.transpose(0, 1), {"transpose"}, set()),
        (lambda x, y: (x * y).add_(1).relu_().half().add_(x).double(), {"add", "relu"}, set()),
        (lambda x, y: (x * y).detach() * x, {"detach"}, set()),
        (lambda x, y: (x * y) * x.new_ones(x.shape) / x.size(0), {"div"}, set()),
        (lambda x, y: (x * y).view(4, 9, 5).softmax(1), {"view", "_softmax"}, set()),
        (lambda x, y: normalised(x * y), {"native_batch_norm"}, set()),
        (lambda x, y: normalised((x * y).flatten(1)), set(), {"native_batch_norm"}),
        (lambda x, y: normalised(x) * y, set(), {"native_batch_norm"}),
    ],
)
def test_compositions(function, inside, outside):
    x = torch.randn(6, 6, 5, dtype=torch.float64, requires_grad=True)
    tiled = check_loops(function, [x, torch.randn(6, 1, dtype=torch.float64, requires_grad=True)])
    assert inside <= tiled
    assert not outside & tiled


def test_tiles_are_summed_in_float32():
    """In bfloat16, a running sum of ones would stop at 256."""
    x, scale = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((600, 1), (1,)))
    trace = trace_function(lambda x, scale: (x * scale).sum(), [x, scale.requires_grad_()])
    schedule = TileLoop(find_loop(trace.ops, 0, 1), 1)
    total = trace.run(schedule.run, [x, scale])
    total.backward()
    assert len(schedule.tiles) == total == scale.grad == 600
