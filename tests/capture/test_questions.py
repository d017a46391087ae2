"""A module that asks what a proxy would answer wrongly stays opaque."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace

import pytest
import torch
from torch import fx, nn
from torch.fx import Proxy as Symbol
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_traced

import memsave_fx
from memsave_fx import CaptureError
from tests.helpers import Net, frozen_cnn, image


def opaque(lean):
    return [node.target for node in lean.graph.nodes if node.op == "call_module"]


def net(body):
    """Its members branch on a value, so they are opaque."""
    nothing = Net(lambda _, x: None if x.abs().sum() > 0 else x)
    pair = Net(lambda _, x: (x * 2, None) if x.abs().sum() > 0 else (x, x))
    same = Net(lambda _, x: x if x.abs().sum() > 0 else -x)
    return Net(body, nothing=nothing, pair=pair, same=same, scale=nn.Parameter(torch.ones(1)))


def is_missing(value):
    return value is None


def none_in_variable(self, x):
    y = self.nothing(x)
    return y is None


def none_unpacked(self, x):
    _, extra = self.pair(x)
    return 1 if extra is not None else 0


def none_in_object(self, x):
    box = SimpleNamespace(items={"y": self.nothing(x)})
    return box.items["y"] is None


def none_in_comprehension(self, x):
    return len([y for y in (x, self.nothing(x)) if y is not None])


def none_after_branch(self, x):
    y = self.nothing(x)
    return (y if self.training else x) is None


def none_ends_loop(self, x):
    y, turns = x, 0
    while y is not None:
        y, turns = self.nothing(y), turns + 1
    return turns


def none_pattern(self, x):
    match self.nothing(x):
        case None:
            return 1
    return 0


def class_pattern(self, x):
    match x + 1:
        case torch.Tensor():
            return 1
    return 0


def sequence_pattern(self, x):
    match self.pair(x):
        case [_, _]:
            return 1
    return 0


def dtype_in_variable(self, x):
    dtype = x.dtype
    return dtype is torch.float32


WRONG = {
    "type is": lambda m, x: type(x) is torch.Tensor,
    "type in": lambda m, x: type(x + 1) in (torch.Tensor, nn.Parameter),
    "type's name": lambda m, x: type(m.scale * 2).__name__ == "Tensor",
    "type mapped": lambda m, x: torch.Tensor in map(type, [x]),
    "class": lambda m, x: (x + 1).__class__ is torch.Tensor,
    "abstract class": lambda m, x: isinstance(m.pair(x), Sequence),
    "callable": lambda m, x: callable(x),
    "none": lambda m, x: m.nothing(x) is None,
    "none in item": lambda m, x: m.pair(x)[1] is None,
    "none in helper": lambda m, x: is_missing(m.nothing(x)),
    "identity": lambda m, x: m.same(x) is x,
    "id": lambda m, x: id(m.same(x)) == id(x),
    "proxy": lambda m, x: isinstance(x, fx.Proxy),
    "proxy renamed": lambda m, x: isinstance(x, Symbol),
    "tracing": lambda m, x: fx._symbolic_trace.is_fx_tracing(),
    "tracing renamed": lambda m, x: is_traced(),
} | {
    question.__name__: question
    for question in (
        *(none_in_variable, none_unpacked, none_in_object, none_in_comprehension),
        *(none_after_branch, none_pattern, class_pattern, sequence_pattern, dtype_in_variable),
        none_ends_loop,
    )
}


def asking(question):
    return net(lambda m, x: x * (2 + question(m, x)))


@pytest.mark.parametrize("name", WRONG)
def test_module_that_asks_stays_opaque_and_the_rest_is_rewritten(rewrite, name):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), asking(WRONG[name]), frozen_cnn())
    assert opaque(rewrite.check(model, image(), swaps={"relu_bitmask"})) == ["1"]


def test_root_that_asks_raises_with_the_users_line():
    line, debugger = none_in_variable.__code__.co_firstlineno + 2, sys.gettrace()
    with pytest.raises(CaptureError, match=rf"`is None`.*test_questions\.py:{line}\b"):
        memsave_fx.rewrite(asking(none_in_variable), (image(),))
    assert sys.gettrace() is debugger


def test_question_before_a_long_branch_is_noticed():
    scope = {}
    exec("def body(m, x):\n if m.nothing(x) is None:\n" + "  x = -x\n" * 101 + " return x", scope)
    with pytest.raises(CaptureError, match="`is None`"):
        memsave_fx.rewrite(net(scope["body"]), (image(),))


def test_questions_with_known_answers_are_traced(rewrite):
    def body(self, x):
        y = self.same(x)
        outputs, doubled = [y], y * 2
        if x is None or doubled is None or outputs is None or self.scale is None:
            return None
        return y.relu() * 2 if type(outputs) is list and type(self.same) is Net else y

    assert opaque(rewrite.check(net(body), image(), swaps={"relu_bitmask"})) == ["same"]
