"""Every loop that the analysis accepts gives eager's results, on PyTorch's own samples."""

import contextlib
import os
from itertools import islice, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from memsave_fx.tiling import body
from memsave_fx.tiling.calls import trace_function
from memsave_fx.tiling.find import find_loop, loops_through
from memsave_fx.tiling.rules import RULES
from memsave_fx.tiling.tiles import TileLoop
from tests.helpers import fresh, loss_of

# For each row of the table, one of torch's operators that runs its kernel.
NAMES = """
    add addmm amax amin aminmax any all argmax argmin baddbmm bmm cat cdist clamp clone
    constant_pad_nd cummax cummin cumprod cumsum div einsum expand flip gather index_add
    index_select kthvalue lerp log_softmax logcumsumexp logsumexp masked_fill matmul max mean median
    min mm mul neg permute pow prod repeat reshape roll scatter scatter_add scatter_reduce select
    slice softmax sort split split_with_sizes squeeze stack std std_mean sub sum t to topk transpose
    unbind unsqueeze var var_mean view view_as_complex where linalg.vector_norm __getitem__
    fft.fft2 fft.irfft2 fft.rfft2
"""
FUNCTIONAL = """
    adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d batch_norm
    binary_cross_entropy binary_cross_entropy_with_logits conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cross_entropy embedding glu group_norm huber_loss interpolate
    kl_div layer_norm linear max_pool2d max_pool3d mse_loss nll_loss normalize pad pixel_shuffle
    pixel_unshuffle prelu rms_norm scaled_dot_product_attention smooth_l1_loss soft_margin_loss
"""
WANTED = {*NAMES.split(), *(f"nn.functional.{name}" for name in FUNCTIONAL.split())}
# Kernels of a GPU's, and those that the compositions below reach.
ELSEWHERE = ("cudnn", "efficient", "flash_attention", "fused")
ELSEWHERE += ("view_as_real", "bits", "index_put", "euclidean")
MOST_SAMPLES = int(os.environ.get("MOST_SAMPLES", 8))
EVERY_OP = "EVERY_OP" in os.environ  # takes some minutes
OF_EVERYTHING = ("reduction_no_dim", "unbiased")  # variants that leave no dimension to tile
WITHOUT_RULE = ("area", "nearest-exact", "circular")
# Eager itself refuses these, on dense copies of their inputs or with our loss.
UNFIT = ("sparse_sampled_addmm", "sparse_mm_reduce", "as_strided_partial_views", "linalg_eig")
OPS = [
    op
    for op in op_db
    if (op.name in WANTED and op.variant_test_name not in OF_EVERYTHING + WITHOUT_RULE)
    or (EVERY_OP and op.supports_autograd and op.formatted_name not in UNFIT)
]


def results(function, inputs, orders):
    inputs = fresh(inputs)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    torch.manual_seed(0)
    found = [tree_leaves(function(*inputs))]
    for order in range(orders, 0, -1):
        if torch.is_tensor(loss := loss_of([t * t for t in found[-1] if torch.is_tensor(t)])):
            found.append(
                torch.autograd.grad(loss, leaves, None, True, order > 1, allow_unused=True)
            )
    return found, torch.rand(2)


@contextlib.contextmanager
def skipping_all_that_is_unread():
    """However small. What is left unset is NaN, so that it shows if backward reads it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_WORTH_SKIPPING", 0)
        patch.setattr(body, "hollow", lambda op, shape: Spoiling(op.func))
        yield


class Spoiling(TorchDispatchMode):
    def __init__(self, func):
        super().__init__()
        self.func = func

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result.fill_(torch.nan) if func is self.func else result


def check_loops(function, inputs, orders=1):
    """Runs each loop in tiles that do not divide it, and returns the ops in their bodies."""
    expected, trace = results(function, inputs, orders), trace_function(function, inputs)
    seeds = [v for op in trace.ops for v in op.results if not v.base][:3] if trace else []
    loops = (loop for seed in seeds for loop in loops_through(trace.ops, 0, seed))
    tiled = set()
    for loop in {(*loop.body.items(),): loop for loop in loops}.values():
        schedule = TileLoop(loop, loop.size)
        step = next((n for n in (2, 3, 4, 5) if loop.rows % n and n < loop.rows), 1)
        starts = range(0, loop.rows, max(step, loop.rows // 4 | 1))
        schedule.tiles = [loop.cut(range(*ends)) for ends in pairwise((*starts, loop.rows))]
        with skipping_all_that_is_unread():
            found = results(lambda *inputs, s=schedule: trace.run(s.run, inputs), inputs, orders)
        torch.testing.assert_close(found, expected, equal_nan=True)
        tiled.update(op.packet.__name__ for op in loop.body)
        tiled.update(f"{op.packet.__name__} slides" for op, f in loop.body.items() if f.window)
    return tiled


def tiled_in_samples(info):
    tiled = set()
    # The sample's own attention sets the seed, which is no kernel.
    operator = F.scaled_dot_product_attention if "attention" in info.name else info.op
    samples = list(islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 200))
    for sample in samples[:: 1 + len(samples) // MOST_SAMPLES]:
        call = sample.input, sample.args, sample.kwargs
        tensors = [leaf for leaf in tree_leaves(call) if torch.is_tensor(leaf)]

        def function(*inputs, call=call):
            # Ops on both sides make a loop run through views too.
            supply = (t * 1 if t.is_floating_point() else t for t in inputs)
            first, args, kwargs = tree_map_only(torch.Tensor, lambda _: next(supply), call)
            outputs = tree_leaves(operator(first, *args, **kwargs))
            return [output * 2 for output in outputs if torch.is_tensor(output)]

        tiled |= check_loops(function, tensors)
    return tiled


@pytest.mark.parametrize("info", OPS, ids=lambda info: info.formatted_name)
def test_torchs_samples(info):
    if torch.float64 not in info.supported_dtypes("cpu"):
        pytest.skip("has no float64 kernel")
    tiled = tiled_in_samples(info)
    assert EVERY_OP or tiled - {"mul"} or info.name == "mul"


@pytest.mark.slow
def test_the_samples_reach_every_row_of_the_table():
    fit = (info for info in OPS if torch.float64 in info.supported_dtypes("cpu"))
    tiled = set().union(*map(tiled_in_samples, fit))
    missed = {packet.__name__ for packet in RULES} - tiled
    assert not {name for name in missed if not any(word in name for word in ELSEWHERE)}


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
        lambda x, y: (x * y).bernoulli_(0.5),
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
        (lambda x, y: F.dropout(F.dropout(x * y).sin(), 0.2), {"spread_bits"}, {"draw_bits"}),
        (lambda x, y: F.dropout((x * y).transpose(0, 2)).sin(), {"spread_bits"}, set()),
        (lambda x, y: F.dropout1d(x * y).sin(), {"sin"}, set()),
        (lambda x, y: (F.dropout(x * y), F.dropout(x))[0].sin(), {"spread_bits"}, set()),
        (lambda x, y: torch.native_dropout(x * y, 0.3, True)[0].sin(), {"spread_bits"}, set()),
        (lambda x, y: torch.view_as_real(torch.fft.rfft(x * y)).sin(), {"view_as_real"}, set()),
        (
            lambda x, y: torch.zeros_like(x).index_put((y[:, 0].abs().long(),), x * y, True),
            {"index_put"},
            set(),
        ),
        (lambda x, y: (z := (x * y).repeat(99, 1, 1).view(-1, 5)).T @ z, {"mm"}, set()),
        (lambda x, y: torch.div(1.0, (x * y).exp() + 1).sum(1), {"div"}, set()),
        (lambda x, y: torch.sub(1.0, torch.mul(2.0, x * y)) / (y.detach() + 9), {"div"}, set()),
        (lambda x, y: (x * y).repeat(1, 1, 8).max(2, True)[0].mul(x).sin(), {"max"}, set()),
        (lambda x, y: (x * y)[::2].sin() + (x * y)[1::2], {"slice slides"}, set()),
        (lambda x, y: (z := x * y)[:3].sin() * z[3:], {"slice slides"}, set()),
        (lambda x, y: (x * y).repeat(1, 1, 8).min(2)[0].exp(), {"min", "repeat"}, set()),
        (lambda x, y: (x * y).repeat(1, 1, 16).topk(2)[0].sin(), {"topk"}, set()),
        (lambda x, y: torch.cdist(x.view(-1, 5), y.repeat(1, 5)).sin(), {"_euclidean_dist"}, set()),
    ],
)
def test_compositions(function, inside, outside):
    x = torch.randn(6, 6, 5, dtype=torch.float64, requires_grad=True)
    y = torch.randn(6, 1, dtype=torch.float64, requires_grad=True)
    tiled = check_loops(function, [x, y])
    if "relu" not in inside:  # which is in half precision
        check_loops(function, [x, y], orders=2)
    assert inside <= tiled
    assert not outside & tiled


def test_third_derivatives():
    def function(x, weight):
        return (F.conv1d(x.sin(), weight, padding=1).tanh() @ x.mT).cos().sum(0)

    inputs = [
        torch.randn(n, 3, m, dtype=torch.float64, requires_grad=True) for n, m in ((5, 9), (3, 3))
    ]
    assert {"bmm", "convolution slides"} <= check_loops(function, inputs, orders=3)


def test_tiles_are_summed_in_float32():
    """In bfloat16, a running sum of ones would stop at 256."""
    x, scale = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((600, 1), (1,)))
    trace = trace_function(lambda x, scale: (x * scale).sum(), [x, scale.requires_grad_()])
    schedule = TileLoop(find_loop(trace.ops, 0, 1), 1)
    total = trace.run(schedule.run, [x, scale])
    total.backward()
    assert len(schedule.tiles) == total == scale.grad == 600
