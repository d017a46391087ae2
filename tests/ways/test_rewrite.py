"""What `rewrite` returns."""

import copy
import io
import pickle

import pytest
import torch
from torch import fx, nn

import memsave_fx
from tests.helpers import Net, assert_same, frozen_cnn, image, step, swaps_in


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.cnn, self.unused = frozen_cnn(), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones(1))
        self.register_buffer("shift", torch.ones(1), persistent=False)
        self.offset = 1.0

    def forward(self, x):
        return self.cnn(x * self.scale + self.shift + torch.tensor(self.offset))


@pytest.fixture
def model():
    return Model().eval()


@pytest.fixture
def lean(model):
    return memsave_fx.rewrite(model, (image(),))


def assert_trains_like(lean, model, x=None):
    x = image() if x is None else x
    assert_same(step(lean, lean, [x]), step(model, model, [x]))
    assert "leaky_relu_bitmask" in swaps_in(lean.graph)


def test_is_a_graph_module_on_the_same_tensors(model, lean):
    assert isinstance(lean, fx.GraphModule)
    assert list(lean.state_dict()) == list(model.state_dict())
    for members in (nn.Module.parameters, nn.Module.buffers):
        assert list(map(id, members(lean))) == list(map(id, members(model)))


def test_leaves_the_original_untouched(model):
    def state():
        return [(type(m), dict(vars(m))) for m in model.modules()]

    x = image()
    before, weights, stream = state(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    memsave_fx.rewrite(model, (x,))
    assert state() == before
    assert_same((model.state_dict(), torch.get_rng_state()), (weights, stream))
    assert x.grad is None
    assert model.scale.grad is None


def test_prints_readably(lean, capsys):
    assert "memsave_fx.ops.relu_bitmask" in str(lean.graph)
    assert "def forward(self, x)" in lean.code
    assert lean.code in str(lean)
    lean.graph.print_tabular()
    lean.print_readable()
    assert capsys.readouterr().out.count("relu_bitmask") >= 2


def test_graph_runs_in_an_interpreter(model, lean):
    x = image()
    assert_same(fx.Interpreter(lean).run(x), model(x))


def test_follows_to(model, lean):
    reference = copy.deepcopy(model).double()
    assert_trains_like(lean.double(), reference, image(dtype=torch.float64))
    assert model.shift.dtype == torch.float64


def test_follows_changes_to_the_model(model, lean):
    model.offset = 3.0
    assert_trains_like(lean, model)
    lean.offset = 4.0
    model.cnn[2] = nn.Tanh()
    assert_trains_like(lean, model)
    model.load_state_dict(Model().state_dict(), assign=True)
    assert_trains_like(lean, model)
    assert model.offset == 4.0


def test_notices_a_hook_added_later(model, lean):
    with model.cnn[4].register_forward_hook(lambda m, args, output: output * 2):
        assert_trains_like(lean, model)
    with nn.modules.module.register_module_forward_hook(lambda m, args, output: output + 1):
        x = image()
        assert_same(lean(x), model(x))
    assert_trains_like(lean, model)


def test_graph_shows_the_latest_plan(lean):
    assert "batch_norm" in swaps_in(lean.graph)
    lean.train()(image())
    assert "batch_norm" not in swaps_in(lean.graph)


def test_plans_once_for_calls_that_are_alike(model, lean, graphs):
    for batch in (4, 5, 4):
        model.epoch = batch
        lean(image(batch, 3, 19, 21))
    assert graphs[0] is graphs[1] is graphs[2]


def saved_and_loaded(lean):
    file = io.BytesIO()
    torch.save(lean, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda lean: pickle.loads(pickle.dumps(lean)), saved_and_loaded]
)
def test_copy_is_independent_and_keeps_the_options(model, clone):
    twin = clone(memsave_fx.rewrite(model, (image(),), skip="pool"))
    assert "relu_bitmask" in twin.code
    assert twin.scale is not model.scale
    assert_trains_like(twin, model)
    assert "max_pool2d" not in swaps_in(twin.graph)


def test_as_part_of_a_larger_model(model, lean):
    outer, reference = nn.Sequential(lean), nn.Sequential(Model().eval())
    outer.load_state_dict(reference.state_dict())
    x = image()
    for run in (memsave_fx.rewrite(outer, (x,)), torch.compile(outer, backend="memsave")):
        assert_same(step(run, outer, [x]), step(reference, reference, [x]))


def test_rewriting_twice_starts_from_the_original(model, lean):
    again = memsave_fx.rewrite(lean, (image(),), skip="pool")
    assert_trains_like(again, model)
    assert "max_pool2d" not in swaps_in(again.graph)


def test_graph_module_without_examples_suggests_then_settles():
    model = nn.Sequential(frozen_cnn(), nn.ReLU(), nn.Conv2d(4, 4, 1))
    lean = memsave_fx.rewrite(fx.symbolic_trace(model))
    suggested = swaps_in(lean.graph)
    assert (suggested.count("conv2d"), suggested.count("relu_bitmask")) == (3, 1)
    assert_trains_like(lean, model)
    assert swaps_in(lean.graph).count("conv2d") == 2  # the caller holds the first one's input


def test_lazy_module_is_rewritten_once_it_has_shapes():
    model = nn.Sequential(nn.LazyConv2d(3, 1), frozen_cnn())
    lean = memsave_fx.rewrite(model, (image(),))
    with pytest.warns(UserWarning, match="lazy module"):
        lean(image())
    assert_trains_like(lean, model)


def test_error_inside_the_graph_leaves_the_modes_as_they_were():
    def body(self, x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x @ torch.ones(21, 2)

    lean = memsave_fx.rewrite(Net(body), (image(),))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        lean(image(4, 5))
    assert torch.is_grad_enabled()
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((torch.relu, (image(),)), "Expected a torch.nn.Module"),
        ((nn.ReLU(), 3), "must be a tuple"),
        ((nn.ReLU(), (image(), image())), "do not fit"),
    ],
)
def test_bad_arguments_are_named(args, message):
    with pytest.raises(memsave_fx.MemsaveError, match=message):
        memsave_fx.rewrite(*args)
