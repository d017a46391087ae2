"""What the user's program does round a step, or beside it, cannot change the gradients."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import memsave_fx
from tests.helpers import Net, assert_same, frozen, image, step
from tests.ways.test_same_training import Sign

LEANEST = {"budget": "min"}


def stack(*makers, depth=6):
    layers = nn.Sequential(*(make() for _ in range(depth) for make in makers))
    return Net(lambda self, x: self.layers(x), layers=layers), image(1024, 32)


linear, norm = partial(nn.Linear, 32, 32), partial(nn.LayerNorm, 32)


def formula(self, x):
    x = x * self.scale + self.shift
    return x * x.sigmoid() * F.softplus(x).tanh() + (x * self.scale.t().t()).sin() * x


def tiled():
    weights = {"scale": torch.rand(1, 256), "shift": torch.rand(256)}
    activation = Net(formula, **{name: nn.Parameter(t) for name, t in weights.items()})
    model = nn.Sequential(nn.Linear(32, 256), activation, nn.Linear(256, 4))
    return model.double(), image(1024, 32, dtype=torch.float64)


def assert_near(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("options", [{}, LEANEST])
@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_fills_its_noise_after_it_saves_it(way, options, inplace):
    way.check(*stack(linear, partial(nn.RReLU, inplace=inplace)), **options)
    assert way.replays("rrelu") == bool(options)


# Writes between forward and backward


def in_place(weight):
    weight.data.mul_(0.9).add_(0.1)


def through_numpy(weight):
    weight.detach().numpy()[...] += 0.1


def assigned(weight):
    weight.data = weight.data * 0.9 + 0.1


def one_element(weight):
    weight.data.view(-1)[-1] += 1e-4


def written(run, model, x, write, context=contextlib.nullcontext):
    """A step in which `write` changes every weight, buffer and input before backward."""

    def call(x):
        output = run(x)
        for tensor in (*model.parameters(), *model.buffers(), x):
            if tensor.is_floating_point():
                write(tensor)
        return output

    return step(call, model, [x], context)


def after_writing(way, model, x, write, context=contextlib.nullcontext, **options):
    eager, lean = copy.deepcopy(model), way(model, x, **options)
    return written(lean, model, x, write, context), written(eager, eager, x, write, context)


def big_weight(self, x):
    return (x.sin() * self.table).sin()


@pytest.mark.parametrize("write", [in_place, through_numpy, assigned])
def test_write_before_backward_gives_eagers_gradients(way, write):
    table = lambda: Net(big_weight, table=nn.Parameter(torch.randn(1024, 32)))
    norms = norm, partial(nn.BatchNorm1d, 32), lambda: nn.BatchNorm1d(32).eval()
    model, x = stack(table, linear, *(m for n in norms for m in (n, nn.SiLU)), depth=3)
    assert_same(*after_writing(way, model, x, write))
    assert way.replays("layer_norm") and way.replays("batch_norm")


def test_bias_may_change_in_place_as_in_eager(way):
    def results(run, model):
        loss = run(x).sum()
        with torch.no_grad():
            model.layers[3].bias.add_(1)
        return torch.autograd.grad(loss, [*model.parameters()])

    model, x = stack(partial(nn.BatchNorm1d, 32), nn.SiLU, linear)
    eager = copy.deepcopy(model)
    assert_same(results(way(model, x), model), results(eager, eager))
    assert way.replays("3_batch_norm")


def test_write_to_the_weights_of_an_opaque_module(rewrite):
    body = lambda m, x: m.norm(x).sin() if x.dim() == 2 else x
    model, x = stack(linear, lambda: Net(body, norm=norm()), nn.SiLU)
    assert_same(*after_writing(rewrite, model, x, in_place))
    assert "recompute_layers_1" in rewrite.recomputed


@pytest.mark.parametrize("write", [in_place, assigned])
def test_write_to_the_weights_of_a_tiled_region(way, loops, write):
    assert_near(*after_writing(way, *tiled(), write))
    assert loops


def test_write_before_a_tiled_regions_double_backward(way, loops):
    def results(run, model):
        loss = run(x).square().sum()
        for weight in model.parameters():
            in_place(weight)
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), [*model.parameters()])

    model, x = tiled()
    eager = copy.deepcopy(model)
    torch.testing.assert_close(results(way(model, x), model), results(eager, eager))
    assert loops


def test_write_to_frozen_weights_under_autocast(way):
    model, x = stack(lambda: frozen(linear()), norm, nn.SiLU)
    assert_same(*after_writing(way, model, x, in_place, partial(torch.autocast, "cpu")))
    assert way.recomputed


def wide_head():
    body = lambda m, x: F.cross_entropy(m.head(x), torch.arange(256))
    return Net(body, head=nn.Linear(64, 4000)), image(256, 64)


def wide_frozen_layers():
    return frozen(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))), image(16, 256)


@pytest.mark.parametrize(
    ("build", "options", "is_autocast"),
    [
        (partial(stack, linear, norm, nn.SiLU), LEANEST, False),
        (wide_head, {}, False),
        (wide_frozen_layers, {}, True),
    ],
)
@pytest.mark.parametrize("write", [in_place, one_element])
def test_write_to_a_weight_too_large_to_copy_is_an_error(way, build, options, is_autocast, write):
    context = partial(torch.autocast, "cpu", enabled=is_autocast)
    with pytest.raises(memsave_fx.MemsaveError, match=r"changed after the forward pass.*\.data"):
        after_writing(way, *build(), write, context, **options)


@pytest.mark.parametrize("activation", [F.relu, torch.tanh])
def test_write_through_data_to_what_backward_reads(way, activation):
    def body(_, x):
        y = activation(x * 2)
        y.data.sub_(0.5)
        return y * 3

    way.check(*stack(lambda: frozen(linear()), partial(Net, body), nn.ReLU), swaps={"relu_bitmask"})


# Settings that differ between forward and backward


@contextlib.contextmanager
def switched(get, put, value):
    old = get()
    put(value)
    try:
        yield
    finally:
        put(old)


lossy_hooks = partial(
    torch.autograd.graph.saved_tensors_hooks, torch.Tensor.half, torch.Tensor.double
)
AMBIENT = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "default_dtype": partial(
        switched, torch.get_default_dtype, torch.set_default_dtype, torch.half
    ),
    "default_device": partial(torch.device, "meta"),
    "no_mkldnn": partial(
        switched, torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled, False
    ),
    "precision": partial(
        switched, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "deterministic": partial(
        switched,
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        True,
    ),
    "math_attention": partial(sdpa_kernel, SDPBackend.MATH),
    "autocast": partial(torch.autocast, "cpu"),
    "lossy_hooks": lossy_hooks,
    "no_hooks": partial(torch.autograd.graph.disable_saved_tensors_hooks, "no hooks here"),
    "dual_level": torch.autograd.forward_ad.dual_level,
    "anomaly": partial(torch.autograd.set_detect_anomaly, True),
    "flop_counter": partial(FlopCounterMode, display=False),
}


def sensitive(_, x):
    """Reads the default dtype, the default device, the generator and the choice of attention."""
    x = x * (torch.arange(32) / 7).sin() * torch.rand(1024, 32)
    heads = x.view(8, 4, 32, 32)
    return F.scaled_dot_product_attention(heads, heads, heads).view_as(x)


def backward_under(run, model, x, context):
    torch.manual_seed(1)
    loss = run(x).square().sum()
    with context():
        return torch.autograd.grad(loss, [x, *model.parameters()])


def test_replays_ignore_what_backward_is_called_under(way):
    model, x = stack(linear, partial(Net, sensitive), nn.Dropout, norm, depth=4)
    lean = way(model, x, **LEANEST)
    for context in AMBIENT.values():
        assert_same(*(backward_under(run, model, x, context) for run in (lean, model)))
    assert way.replays("attention") and way.replays("rand")


def test_tiles_ignore_what_backward_is_called_under(way, loops):
    model, x = tiled()
    lean = way(model, x)
    for context in AMBIENT.values():
        assert_near(*(backward_under(run, model, x, context) for run in (lean, model)))
    assert len(loops) == len(AMBIENT)


@pytest.mark.parametrize("name", ["default_dtype", "no_mkldnn", "precision", "math_attention"])
def test_replays_keep_what_only_forward_was_called_under(rewrite, name):
    model, x = stack(linear, partial(Net, sensitive), norm, depth=4)
    rewrite.check(model, x, context=AMBIENT[name], **LEANEST)
    assert rewrite.replays("linear")


def test_replay_of_a_factory_keeps_the_default_device(rewrite, replay_everything):
    with torch.device("meta"):
        model, x = stack(linear, partial(Net, lambda _, x: (x * torch.arange(32)).sin()))
        loss = rewrite(model, x, **LEANEST)(x).sum()
    loss.backward()
    assert rewrite.replays("arange")
    assert x.grad.is_meta


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("is_tiled", [False, True])
def test_batched_backward(way, loops, is_tiled):
    def results(run):
        torch.manual_seed(1)
        output = run(x)
        seeds = torch.stack([torch.ones_like(output), output.detach()])
        grad = lambda seed, **options: torch.autograd.grad(output, x, seed, True, **options)
        return grad(seeds, is_grads_batched=True), torch.func.vmap(grad)(seeds)

    noise = partial(Net, lambda _, x: (x * torch.rand_like(x)).sin())
    model, x = tiled() if is_tiled else stack(linear, noise, norm)
    assert_near(results(way(model, x, **{} if is_tiled else LEANEST)), results(model))
    assert loops if is_tiled else way.replays("rand")


def test_backward_inside_the_compiled_function(backend):
    def train(x):
        model.zero_grad()
        model(x).square().sum().backward()
        return [weight.grad for weight in model.parameters()]

    model, x = stack(linear, norm, nn.SiLU)
    assert_same(backend(train)(x), train(x))
    assert len(set(backend.graphs)) == 1
    assert backend.recomputed


# Other threads


@contextlib.contextmanager
def beside(work):
    """Runs `work` over and over on another thread."""
    stop = threading.Event()

    def repeat():
        while not stop.wait(0.0005):
            work()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
    running.result()


def scaled_by_noise(_, w):
    """Linear in `w`, so at ones the gradient of the sum is the output."""
    for _ in range(8):
        w = w * torch.normal(1.0, 0.3, (256, 256))
    return w


def test_thread_that_draws_and_a_replay_leave_each_other_alone(way):
    w, drawn = torch.ones(256, 256, requires_grad=True), []
    lean = way(Net(scaled_by_noise), w, **LEANEST)
    lean(w)  # Dynamo itself puts the generator back after it compiles
    with beside(lambda: drawn.append(torch.randint(2**62, (64,))[-1].item())):
        for _ in range(20):
            output = lean(w)
            torch.testing.assert_close(torch.autograd.grad(output.sum(), w)[0], output)
    assert way.replays("normal")
    assert len(set(drawn)) == len(drawn) > 20


def test_planning_leaves_a_thread_that_draws_alone(rewrite):
    (model, x), drawn = stack(linear, nn.Dropout, nn.RReLU), []
    with beside(lambda: drawn.append(torch.randint(2**62, ()).item())):
        lean = rewrite(model, x, **LEANEST)
    assert "recompute" in lean.code
    assert len(set(drawn)) == len(drawn) > 2


def test_opaque_module_with_its_own_generator_draws_the_same_again(rewrite):
    body = lambda m, x: (x * torch.rand(x.shape, generator=m.own)).sin() if x.dim() else x
    rewrite.check(*stack(linear, lambda: Net(body, own=torch.Generator())), **LEANEST)
    assert "recompute_layers_1" in rewrite.recomputed


def test_two_threads_plan_while_a_third_trains(way):
    def train(model, x):
        run = way(model, x)
        return [torch.autograd.grad(run(x).sum(), x) for _ in range(3)]

    def plain():
        assert_same(torch.autograd.grad(Sign.apply(other(given)).sum(), given), expected)

    other, given = stack(linear, nn.SiLU, depth=2)
    expected = torch.autograd.grad(Sign.apply(other(given)).sum(), given)
    models, inputs = zip(*(stack(linear, norm, nn.SiLU, depth=10) for _ in range(2)), strict=True)
    call = nn.Module.__call__
    with beside(plain), ThreadPoolExecutor(2) as pool:
        found = list(pool.map(train, models, inputs))
    assert nn.Module.__call__ is call
    for grads, model, x in zip(found, models, inputs, strict=True):
        assert_same(grads, [torch.autograd.grad(model(x).sum(), x)] * 3)
    assert way.recomputed
