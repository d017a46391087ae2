"""The ops on their own: edge cases, and what each keeps."""

import contextlib
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from memsave_fx import ops
from memsave_fx.ops import bits
from tests.helpers import assert_same, fresh, saved_bytes

INF, NAN = float("inf"), float("nan")
SHAPE = (3, 4, 9, 11)


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


def call(*args, **kwargs):
    def apply(function, x):
        dtype = torch.float32 if torch.is_autocast_enabled(x.device.type) else x.dtype
        return function(
            x, *(a.to(x.device, dtype) if torch.is_tensor(a) else a for a in args), **kwargs
        )

    return apply


def clamp(x, min=None, max=None, inplace=False):
    return x.clamp_(min, max) if inplace else x.clamp(min, max)


# name: ours, torch's, the call, and the most bits that may be kept for each input element
CASES = {
    "relu": (ops.relu_bitmask, F.relu, call(), 1),
    "relu_": (ops.relu_bitmask, F.relu, call(inplace=True), 1),
    "relu6_": (ops.relu6_bitmask, F.relu6, call(inplace=True), 1),
    "leaky_relu": (ops.leaky_relu_bitmask, F.leaky_relu, call(-0.3), 1),
    "leaky_relu_": (ops.leaky_relu_bitmask, F.leaky_relu, call(0.3, inplace=True), 1),
    "hardtanh": (ops.hardtanh_bitmask, F.hardtanh, call(-1, 0.1), 1),
    "clamp": (ops.clamp_bitmask, clamp, call(-1, 0.1), 1),
    "clamp_min_": (ops.clamp_bitmask, clamp, call(min=0, inplace=True), 1),
    "clamp_max": (ops.clamp_bitmask, clamp, call(max=1), 1),
    "clamp_crossed": (ops.clamp_bitmask, clamp, call(1, -1), 1),
    "clamp_point": (ops.clamp_bitmask, clamp, call(1, 1), 1),
    "dropout": (ops.dropout_bitmask, F.dropout, call(0.3), 1),
    "dropout_": (ops.dropout_bitmask, F.dropout, call(0.3, inplace=True), 1),
    "max_pool": (ops.max_pool2d, F.max_pool2d, call(2), 2),
    "max_pool_ceil": (ops.max_pool2d, F.max_pool2d, call(3, 2, 1, (2, 1), True), 3),
    "max_pool3d": (ops.max_pool3d, F.max_pool3d, call(2, ceil_mode=True), 2),
    "avg_pool": (ops.avg_pool2d, F.avg_pool2d, call(3, 3, 1, True, False), 0),
    "adaptive": (ops.adaptive_avg_pool2d, F.adaptive_avg_pool2d, call((3, None)), 0),
    "reflect": (ops.pad, F.pad, call((2, 1, 0, 3), "reflect"), 0),
    "replicate": (ops.pad, F.pad, call((1, -1, 2, 0), "replicate"), 0),
    "conv": (ops.conv2d, F.conv2d, call(weights(6, 2, 3, 3), weights(6), 2, 1, 2, 2), 0),
    "conv_same": (ops.conv2d, F.conv2d, call(weights(5, 4, 2, 3), padding="same"), 0),
    "transposed": (ops.conv_transpose2d, F.conv_transpose2d, call(weights(4, 2, 3, 3), None, 2), 0),
    "linear": (ops.linear, F.linear, call(weights(7, 11), weights(7)), 0),
    "linear_no_bias": (ops.linear, F.linear, call(weights(7, 11)), 0),
    "batch_norm": (ops.batch_norm, F.batch_norm, call(weights(4), weights(4).abs(), weights(4)), 0),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "empty": lambda x: x[:0],
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
each_case = pytest.mark.parametrize("case", CASES)


def special_values(dtype, device, finite):
    """Ties at every bound, and unless `finite` also NaN and inf."""
    values = (torch.randn(SHAPE) * 4).round() / 2
    if not finite:
        values.view(-1)[::7] = torch.tensor([NAN, INF, -INF, 6, 0.1]).repeat(34)
    return values.to(device, dtype)


def differentiate(function, apply, x, layout, grad_layout, context=contextlib.nullcontext):
    (x,) = fresh([x.requires_grad_()])
    torch.manual_seed(1)
    inner = layout(x * 1)
    with context():
        output = apply(function, inner)
    grad = weights(*output.shape).to(output)
    grad.view(-1)[::97] = INF
    grad = grad_layout(grad) if len(grad) else grad
    seen = []
    x.register_hook(lambda found: seen.append(found.stride()))
    output.backward(grad)
    return output, output.stride(), inner, x.grad, seen, torch.rand(2, device=x.device)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@each_case
def test_gives_eagers_bits_and_layout(case, dtype, layout, device):
    ours, theirs, apply, _ = CASES[case]
    if (case, dtype, device) == ("max_pool3d", torch.bfloat16, "cuda") or (
        device == "cuda" and case in ("adaptive", "reflect", "replicate")
    ):
        pytest.skip("eager's kernel adds in no fixed order")
    grad_layouts = [LAYOUTS["contiguous"], LAYOUTS["channels_last"]]
    if case == "max_pool3d":  # for which these tensors have no batch
        grad_layouts.pop()
        if layout in ("empty", "channels_last"):
            pytest.skip("torch refuses it")
    for finite in (True, False):
        x = special_values(dtype, device, finite)
        for grad_layout in grad_layouts:
            run = partial(
                differentiate, apply=apply, x=x, layout=LAYOUTS[layout], grad_layout=grad_layout
            )
            assert_same(run(ours), run(theirs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "strided"])
@each_case
def test_gives_eagers_bits_under_autocast(case, layout, dtype):
    ours, theirs, apply, _ = CASES[case]
    x = special_values(dtype, "cpu", finite=True)
    args = apply, x, LAYOUTS[layout], LAYOUTS["contiguous"], partial(torch.autocast, "cpu")
    assert_same(differentiate(ours, *args), differentiate(theirs, *args))


@each_case
def test_keeps_no_more_than_it_promises(case, device):
    ours, _, apply, bits_per_element = CASES[case]
    x = torch.randn(64, *SHAPE[1:], device=device, requires_grad=True)
    fixed = 500  # the weights
    assert saved_bytes(lambda: apply(ours, x * 1)) <= x.numel() * bits_per_element / 8 + fixed


@each_case
def test_second_derivative_is_zero_or_none_as_in_eager(case):
    def second(function):
        x, scale = weights(*SHAPE).requires_grad_(), weights(1).requires_grad_()
        torch.manual_seed(0)
        (grad,) = torch.autograd.grad((apply(function, x * 1) * scale).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), (x, scale), allow_unused=True)

    ours, theirs, apply, _ = CASES[case]
    assert_same(second(ours), second(theirs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_case
def test_batched_gradients_and_transforms(case):
    def results(function):
        torch.manual_seed(0)
        x = weights(*SHAPE).requires_grad_()
        output = apply(function, x * 1)
        grads = weights(2, *output.shape)
        batched = torch.autograd.grad(output, x, grads, is_grads_batched=True)
        return batched, torch.func.jvp(lambda x: apply(function, x * 1), (x,), (x.detach(),))

    ours, theirs, apply, _ = CASES[case]
    assert_same(results(ours), results(theirs))


@pytest.mark.parametrize("op", [ops.conv2d, ops.linear])
def test_autocast_keeps_no_copy_of_a_frozen_weight(op):
    weight = weights(16, 16, 3, 3) if op is ops.conv2d else weights(256, 16)
    x = torch.randn(2, 16, 16, 16, requires_grad=True)
    with torch.autocast("cpu"):
        assert saved_bytes(lambda: op(x, weight), weight) == 0


def test_convolution_keeps_no_weight_for_an_input_without_gradient():
    x, weight = torch.randn(2, 3, 8, 8), weights(4, 3, 3, 3).requires_grad_()
    assert saved_bytes(lambda: ops.conv2d(x, weight * 2), x) == 0


def test_pool_window_of_more_than_256_places():
    def gradient(pool):
        x = weights(2, 1, 40, 40).requires_grad_()
        return torch.autograd.grad(pool(x, 20, 7).square().sum(), x)

    assert_same(gradient(ops.max_pool2d), gradient(F.max_pool2d))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[0], lambda x: (x * 1).chunk(2)[0]])
def test_forbidden_inplace_op_fails_before_it_writes(view):
    target = view(torch.full((2, 4), -1.0, requires_grad=True))
    with pytest.raises(RuntimeError, match=r"in-?place"):
        ops.relu_bitmask(target, inplace=True)
    assert (target == -1).all()


@pytest.mark.parametrize("length", [1, 7, 8, 9, 64, 1001])
def test_bits_survive_packing(length, device):
    mask = torch.rand(length, device=device) < 0.5
    packed, layout = bits.pack(mask.clone())
    assert packed.untyped_storage().nbytes() == (length + 7) // 8
    assert_same(bits.unpack(packed, layout), mask.byte())


def test_long_chain_is_freed_without_overflowing_the_stack():
    x = y = torch.ones(2, requires_grad=True)
    for _ in range(20_000):
        y = ops.relu_bitmask(y)
    del y
    assert x._use_count() == 1


@pytest.mark.parametrize("name", ops.__all__)
def test_pickles_under_its_public_name(name):
    stored = pickle.dumps(getattr(ops, name), 0)
    assert stored.startswith(f"cmemsave_fx.ops\n{name}\n".encode())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    "case", [c for c in CASES if not c.startswith(("conv", "tr", "lin", "bat"))]
)
def test_never_waits_for_the_gpu(case):
    ours, _, apply, _ = CASES[case]
    x = torch.randn(SHAPE, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        apply(ours, x * 1).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad is not None
