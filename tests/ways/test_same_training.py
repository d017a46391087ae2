"""Through both ways in, a step is eager's: outputs, gradients, buffers, hooks, random stream."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from tests.helpers import Net, assert_same, frozen, frozen_cnn, image, loss_of, step

CNN_SWAPS = {"conv2d", "batch_norm", "relu_bitmask", "max_pool2d", "leaky_relu_bitmask"}
CNN_SWAPS |= {"pad", "avg_pool2d"}


def conv(channels=3):
    return frozen(nn.Conv2d(channels, channels, 3, padding=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_dtypes_and_layouts(way, dtype, layout):
    x = image(dtype=dtype).contiguous(memory_format=layout)
    way.check(frozen_cnn().to(dtype, memory_format=layout), x, swaps=CNN_SWAPS)


def test_on_each_device(way, device):
    layers = conv(), nn.BatchNorm2d(3).eval(), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), conv()
    model = frozen(nn.Sequential(*layers)).to(device)
    way.check(model, image(device=device), swaps={"conv2d", "dropout_bitmask", "max_pool2d"})


def test_non_contiguous_input(way):
    way.check(frozen_cnn(), image(4, 3, 21, 38).transpose(2, 3)[:, :, ::2], swaps=CNN_SWAPS)


def test_empty_batch(way):
    way.check(frozen_cnn(), image(0, 3, 19, 21))


def test_nan_inf_and_ties(way):
    x = image().detach().round()
    x.view(-1)[:300:3] = torch.tensor([torch.nan, torch.inf, -torch.inf, 6.0]).repeat(25)
    body = lambda _, x: F.max_pool2d(F.relu6(x * 1) + (x * 1).clamp(-1, 1) + (x * 1).relu(), 2)
    swaps = {"relu6_bitmask", "clamp_bitmask", "relu_bitmask", "max_pool2d"}
    way.check(Net(body), x.requires_grad_(), swaps=swaps)


def test_autocast(way):
    model = nn.Sequential(frozen_cnn(), nn.Flatten(), frozen(nn.Linear(80, 64)), nn.Linear(64, 2))
    autocast = partial(torch.autocast, "cpu")
    way.check(model, image(), context=autocast, swaps={"conv2d", "linear", "relu_bitmask"})


def test_autocast_sums_gradients_on_a_shared_cast_as_eager_does(way):
    model = Net(lambda m, x: (m.a(x) + m.b(x) + m.c(x)).relu() * 2, a=conv(), b=conv(), c=conv())
    way.check(model, image(), context=partial(torch.autocast, "cpu"), swaps={"relu_bitmask"})
    assert "conv2d" not in way.swaps


def test_autocast_and_no_grad_inside_forward(way):
    def body(self, x):
        with torch.no_grad():
            scale = self.a(x).sigmoid()
        with torch.autocast("cpu"):
            x = self.b(x * scale)
            with torch.autocast("cpu", enabled=False):
                x = self.a(x.float().relu())
            x = self.b(x)
        return self.a(x.float())

    way.check(Net(body, a=nn.Conv2d(3, 3, 1), b=conv()), image(), swaps={"conv2d"})


def test_inplace_ops_on_views(way):
    def body(self, x):
        y = self.conv(x)
        alias = y
        y += 1
        y[:, 2] = y[:, 0] * 2
        y[:, :2].relu_()
        return self.conv(alias) + self.linear(alias).relu_().sum(-1, keepdim=True)

    model = Net(body, conv=conv(), linear=frozen(nn.Linear(21, 30)))
    way.check(model, image(), swaps={"relu_bitmask", "conv2d"})


def test_inplace_op_on_the_input_is_seen_by_the_caller(way):
    model = Net(lambda m, x: m.conv(x.relu_()).relu() * 2, conv=conv())
    x = image()
    given = x * 1
    way(model, x * 1)(given).sum().backward()
    assert_same(given, x.relu())
    assert "relu_bitmask" in way.swaps


def test_tied_weights_and_a_module_called_twice(way):
    a, b, c = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), conv()
    b.weight = a.weight
    model = nn.Sequential(a, nn.ReLU(), c, b, nn.ReLU(), c)
    way.check(model, image(), swaps={"conv2d", "relu_bitmask"})


@pytest.mark.parametrize("where", ["", "4", "5"])
def test_hooks_fire_as_in_eager(way, where):
    calls = {"lean": [], "eager": []}
    models = {name: frozen_cnn() for name in calls}
    models["eager"].load_state_dict(models["lean"].state_dict())

    def hook(name):
        module, log = models[name].get_submodule(where), calls[name]
        module.register_forward_pre_hook(lambda m, args: log.append("pre") or args[0] * 2)
        module.register_forward_hook(lambda m, args, out: log.append(m is module) or out + 1)
        module.register_full_backward_hook(lambda *_: log.append("backward"))

    for name in calls:
        hook(name)
    x = image()
    lean = way(models["lean"], x)
    assert calls["lean"] == []
    for _ in range(2):
        assert_same(step(lean, models["lean"], [x]), step(models["eager"], models["eager"], [x]))
    assert calls["lean"] == calls["eager"] == ["pre", True, "backward"] * 2
    if way.name == "rewrite":  # Dynamo captures nothing of a Sequential round a backward hook
        assert "relu_bitmask" in way.swaps


def test_forward_hook_inside_a_captured_graph(way):
    model, seen = frozen_cnn(), []
    model[4].register_forward_hook(lambda m, args, out: seen.append(out.detach().sum()))
    way.check(model, image(), swaps={"relu_bitmask"})
    assert len(seen) == 4
    assert_same(seen[0], seen[1])


@pytest.mark.parametrize(
    "norm", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm]
)
def test_parametrizations(way, norm):
    model = nn.Sequential(norm(nn.Conv2d(3, 3, 3)), nn.ReLU(), conv(), nn.ReLU(), conv())
    way.check(model, image(), swaps={"conv2d", "relu_bitmask"})


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_buffers_move_once(way, momentum):
    body = lambda m, x: m.conv(m.norm(x).relu())
    model = Net(body, norm=nn.BatchNorm2d(3, momentum=momentum), conv=conv())
    way.check(model, image(), swaps={"relu_bitmask"})
    assert model.norm.num_batches_tracked == 2


def test_buffer_changed_in_forward(way):
    def body(self, x):
        self.count += 1
        self.mean.mul_(0.5).add_(x.detach().mean())
        return self.conv((x * self.count.clone() + self.mean).relu())

    model = Net(body, count=nn.Buffer(torch.zeros(())), mean=nn.Buffer(torch.ones(1)), conv=conv())
    way.check(model, image(), swaps={"relu_bitmask"})
    assert model.count == 2


def test_random_stream(way):
    body = lambda m, x: m.conv(F.dropout(x + torch.randn(21), 0.3) * torch.rand_like(x))
    way.check(Net(body, conv=conv()), image(), swaps={"dropout_bitmask"})


@pytest.mark.parametrize("reentrant", [False, True])
def test_users_checkpoint_replays_dropout(way, reentrant):
    def body(self, x):
        x = checkpoint(self.block, x * 1, use_reentrant=reentrant)
        return self.conv(x.relu())

    block = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Dropout(), nn.Conv2d(3, 3, 1))
    way.check(Net(body, block=block, conv=conv()), image(), swaps={"relu_bitmask"})


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_users_checkpoint(way, reentrant):
    model, x = nn.Sequential(nn.Dropout(), frozen_cnn()), image()
    wrap = lambda run: lambda x: checkpoint(run, x * 1, use_reentrant=reentrant)
    assert_same(step(wrap(way(model, x)), model, [x]), step(wrap(model), model, [x]))
    assert "relu_bitmask" in way.swaps


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 1)


reverse = Reverse.apply


def test_users_autograd_functions_keep_their_backward(way):
    body = lambda m, x: m.conv((reverse(x * 2) * Sign.apply(m.scale)).relu())
    model = Net(body, scale=nn.Parameter(torch.randn(21)), conv=conv())
    way.check(model, image(), swaps={"relu_bitmask"})


def test_freezing_and_modes_may_change_between_steps(way):
    model = nn.Sequential(nn.Dropout(), frozen_cnn())
    eager, x = copy.deepcopy(model), image()
    lean = way(model, x)
    for change, is_swapped in (
        (lambda m: m.eval(), True),
        (lambda m: m.requires_grad_(True), False),
        (lambda m: m.train(), False),
        (lambda m: m.requires_grad_(False).eval(), True),
    ):
        change(lean), change(eager)
        way.graphs.clear()
        assert_same(step(lean, model, [x]), step(eager, eager, [x]))
        assert ("batch_norm" in way.swaps) == is_swapped


def test_optimizer_made_before_wrapping(way):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), frozen_cnn())
    eager, x = copy.deepcopy(model), image()
    optimizers = [torch.optim.Adam(m[0].parameters()) for m in (model, eager)]
    for run, optimizer in zip((way(model, x), eager), optimizers, strict=True):
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(run(x)).backward()
            optimizer.step()
    assert_same(model.state_dict(), eager.state_dict())
    assert way.swaps >= CNN_SWAPS


def test_changing_shapes(way):
    model = Net(lambda m, x: m.cnn(x).view(x.size(0), -1), cnn=frozen_cnn())
    lean = way(model, image())
    for shape in [(4, 3, 19, 21), (5, 3, 19, 21), (7, 3, 30, 17), (1, 3, 16, 16), (33, 3, 9, 9)]:
        way.graphs.clear()
        x = image(*shape)
        assert_same(step(lean, model, [x]), step(model, model, [x]))
        assert way.swaps >= {"relu_bitmask", "conv2d"}


def test_changing_python_floats(way):
    model, x = nn.Sequential(nn.Dropout(), nn.LeakyReLU(), conv()), image()
    lean = way(model, x)
    for p in (0.5, 0.2, 0.1):
        way.graphs.clear()
        model[0].p = model[1].negative_slope = p
        assert_same(step(lean, model, [x]), step(model, model, [x]))
        assert way.swaps >= {"dropout_bitmask", "leaky_relu_bitmask"}


def branch(_, x):
    return x * 2 if x.sum() > 0 else x * 3


def test_branch_on_a_value(way):
    body = lambda m, x: m.last(m.branch(m.first(x).relu() - 0.3))
    model = Net(body, first=conv(), branch=Net(branch), last=frozen_cnn())
    lean = way.check(model, image(), swaps=CNN_SWAPS)
    x = image() * 100
    assert_same(step(lean, model, [x]), step(model, model, [x]))


def both(way, scenario, model=None):
    model = model or nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh(), frozen_cnn())
    eager, x = copy.deepcopy(model), image()
    assert_same(scenario(way(model, x), model, x), scenario(eager, eager, x))


def test_retain_graph(way):
    def twice(run, model, x):
        loss = loss_of(run(x))
        grads = [torch.autograd.grad(loss, x, retain_graph=keep) for keep in (True, False)]
        with pytest.raises(RuntimeError, match="second time"):
            loss.backward()
        return grads

    both(way, twice)
    assert way.swaps >= CNN_SWAPS


def test_gradient_of_some_inputs(way):
    def some(run, model, x):
        return torch.autograd.grad(loss_of(run(x)), model[0].bias), model[0].weight.grad, x.grad

    both(way, some)
    assert way.swaps >= CNN_SWAPS


def test_double_backward(way):
    def penalty(run, model, x):
        (grad,) = torch.autograd.grad(run(x).square().sum(), x, create_graph=True)
        return grad, torch.autograd.grad(grad.square().sum(), (x, *model[0].parameters()))

    both(way, penalty)
    assert way.swaps >= CNN_SWAPS


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_round_the_model(way):
    def transforms(run, model, x):
        loss_of(run(x))
        loss = lambda x: run(x[None]).square().sum()
        return torch.func.vmap(torch.func.grad(loss))(x.detach()), torch.func.jvp(run, (x,), (x,))

    both(way, transforms)
    assert way.swaps >= CNN_SWAPS


def test_functional_call(way):
    def with_other_weights(run, model, x):
        found = []
        for scale in (2, 3):
            weights = {name: p * scale for name, p in run.named_parameters()}
            output = torch.func.functional_call(run, weights, (x,))
            found.append(torch.autograd.grad(loss_of(output), model[0].weight))
        return found

    both(way, with_other_weights)
    assert way.swaps >= CNN_SWAPS


def test_torch_func_inside_the_compiled_function(backend):
    model, x = frozen_cnn(), image()
    gradient = torch.func.grad(lambda x: model(x).square().sum())
    with pytest.warns(UserWarning, match="torch.func"):
        assert_same(backend(gradient)(x), gradient(x))


def test_changing_a_saved_weight_raises_as_in_eager(way):
    model, x = frozen_cnn(), image()
    for tensor in (model[4].weight, model[1].weight, model[1].running_var):
        loss = way(model, x)(x).sum()
        tensor.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()
    assert way.swaps >= CNN_SWAPS


def test_changing_a_saved_activation_raises_or_is_right(way):
    def body(inplace, self, x):
        y = self.conv(x).relu()
        return self.conv(y.mul_(-2) if inplace else y * -2)

    model, x = Net(partial(body, True), conv=conv()), image()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        step(model, model, [x])
    right = Net(partial(body, False), conv=model.conv)
    assert_same(step(way(model, x), model, [x]), step(right, right, [x]))
    assert "relu_bitmask" in way.swaps


def test_no_grad_and_inference_mode(way):
    model, x = frozen_cnn(), image()
    lean = way(model, x)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert_same(lean(x), model(x))
