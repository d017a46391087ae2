"""The backend: its forms and the fragments that graph breaks make."""

import pytest
import torch
import transformers
from torch import nn

import memsave_fx
from tests.helpers import Net, assert_same, frozen_cnn, image, step, swaps_in


def test_compile_method(backend):
    model, x = Net(lambda self, x: self.cnn(x), cnn=frozen_cnn()), image()
    expected = step(model, model, [x])
    model.compile(backend="memsave", options={"exclude": "cnn.5"})
    assert_same(step(model, model, [x]), expected)
    assert "relu_bitmask" in backend.swaps
    assert "leaky_relu_bitmask" not in backend.swaps


def test_compiled_function(backend):
    model, x = frozen_cnn(), image()
    lean = backend(lambda x: model(x), exclude="5")
    assert_same(step(lean, model, [x]), step(model, model, [x]))
    assert "relu_bitmask" in backend.swaps
    assert "leaky_relu_bitmask" not in backend.swaps


def test_dynamic_shapes(backend):
    model = frozen_cnn()
    lean = torch.compile(model, backend="memsave", dynamic=True)
    for x in (image(), image(7, 3, 30, 33)):
        assert_same(step(lean, model, [x]), step(model, model, [x]))
    assert {"relu_bitmask", "max_pool2d"} <= backend.swaps


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1).requires_grad_(False)
        self.act = nn.LeakyReLU()

    def forward(self, x):
        x = x * 2
        torch._dynamo.graph_break()
        return self.act(self.conv(x))


def test_exclude_tells_apart_modules_that_share_a_graph(backend):
    model = Net(lambda m, x: m.b(m.a(x)), a=Broken(), b=Broken())
    backend.check(model, image(), exclude="b.act")
    swaps = [swaps_in(module.graph) for module in backend.graphs if swaps_in(module.graph)]
    assert swaps[:2] == [["conv2d", "leaky_relu_bitmask"], ["conv2d"]]


def test_graph_break_inside_autocast_and_no_grad(backend):
    def body(self, x):
        with torch.autocast("cpu"):
            y = self.a(x)
            with torch.no_grad():
                scale = self.b(x)
        return y.float().relu() * scale

    backend.check(Net(body, a=Broken(), b=Broken()), image(), swaps={"leaky_relu_bitmask"})
    assert torch.is_grad_enabled()


def test_mode_is_refused_with_the_fix():
    with pytest.raises(memsave_fx.MemsaveError, match="Pass `options`"):
        torch.compile(frozen_cnn(), backend="memsave", mode="max-autotune")(image())


def test_language_model(backend):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(99, (2, 16))
    loss = lambda run: lambda tokens: run(input_ids=tokens, labels=tokens).loss
    assert_same(step(loss(backend(model)), model, [tokens]), step(loss(model), model, [tokens]))
    assert "dropout_bitmask" in backend.swaps
