"""A snapshot copes with any object that eager copes with."""

import enum
import weakref
from collections import OrderedDict
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from memsave_fx.trace.snapshot import RandomState, Snapshot
from tests.helpers import Net, assert_same, frozen_cnn, image, step


def fail(*args, **kwargs):
    raise RuntimeError("touched")


def touchy(base, *names):
    return type("Touchy", (base,), dict.fromkeys(names, fail))


class Endless:
    def __call__(self):
        pass

    def __getattr__(self, name):
        return Endless()


class Colour(enum.Enum):
    RED = 1


def dead_proxy():
    return weakref.proxy(Endless())


def read_only_class():
    return touchy(type, "__setattr__")("Constants", (), {"scale": torch.ones(1)})


def ring_of_modules():
    modules = [nn.Identity() for _ in range(500)]
    for module, following in pairwise(modules):
        module.following = [following]
    return modules


def wrapped_table():
    function = torch.no_grad()(fail)
    function.__wrapped__ = {1: []}
    return function


def odd_attribute_names():
    kind = type("Odd", (), {"": [], 1: []})
    return kind, kind()


ODD = {
    "tensor": lambda: torch.empty(0),
    "array": lambda: np.zeros(3),
    "operators": lambda: touchy(object, "__bool__", "__eq__", "__len__")(),
    "getattr": lambda: touchy(object, "__getattr__", "__call__")(),
    "getattribute": lambda: touchy(object, "__getattribute__")(),
    "endless": Endless,
    "metaclass": lambda: touchy(type, "__eq__", "__getattr__")("Odd", (), {})(),
    "dict property": lambda: type("Odd", (), {"__dict__": property(fail)})(),
    "dict": lambda: touchy(dict, "items", "values", "__len__", "__setitem__")(a=torch.ones(1)),
    "ordered dict": lambda: touchy(OrderedDict, "items", "values", "keys")(a=torch.ones(1)),
    "list": lambda: touchy(list, "__iter__", "__len__", "clear")([torch.ones(1)]),
    "tuple": lambda: touchy(tuple, "__getitem__", "__iter__")([1]),
    "keys": lambda: {1: [], None: {}, torch.ones(2): torch.ones(2)},
    "wrapped table": wrapped_table,
    "attribute names": odd_attribute_names,
    "dead proxy": dead_proxy,
    "read-only class": read_only_class,
    "enum": lambda: Colour,
    "module without init": lambda: nn.Linear.__new__(nn.Linear),
    "ring of modules": ring_of_modules,
}


@pytest.mark.parametrize("name", ODD)
def test_model_that_holds_an_odd_object_is_rewritten(rewrite, monkeypatch, name):
    held = ODD[name]()
    monkeypatch.setitem(globals(), "HELD", held)

    class Holder(nn.Module):
        odd = held

        def forward(self, x):
            return x * 2 if self.training else (self.odd, held, HELD)  # noqa: F821

    model, x = nn.Sequential(Holder(), frozen_cnn()), image()
    model[0].own = [held]
    assert_same(step(rewrite(model, x), model, [x]), step(model, model, [x]))
    assert "relu_bitmask" in rewrite.swaps


class Slotted:
    __slots__ = ("calls", "unset")

    def __init__(self):
        self.calls = 0


def counter_in_slot():
    slotted = Slotted()

    def count():
        slotted.calls += 1
        return slotted.calls

    return count


def counter_in_empty_cell():
    calls: int

    def count():
        nonlocal calls
        try:
            calls += 1
        except NameError:
            calls = 1
        return calls

    return count


def counter_in_new_global():
    scope = {}
    exec("def count(): global n; n = globals().get('n', 0) + 1; return n", scope)
    return scope["count"]


def counter_in_private_class_attribute():
    class Counter:
        _calls = 0

    def count():
        Counter._calls += 1
        return Counter._calls

    return count


@pytest.mark.parametrize(
    "counter",
    [
        counter_in_slot,
        counter_in_empty_cell,
        counter_in_new_global,
        counter_in_private_class_attribute,
    ],
)
def test_state_changes_once_for_each_call(rewrite, counter):
    cnn, x = frozen_cnn(), image()
    model, eager = (
        nn.Sequential(Net(lambda m, x: x * m.count(), count=counter()), cnn) for _ in range(2)
    )
    lean = rewrite(model, x)
    for _ in range(2):
        assert_same(step(lean, model, [x]), step(eager, eager, [x]))
    assert "relu_bitmask" in rewrite.swaps


def test_restoring_keeps_an_ordered_dict_whole():
    table = OrderedDict(a=1)
    state = Snapshot(table)
    table["b"] = table.pop("a") + 1
    state.restore()
    assert list(table.items()) == [("a", 1)]


def test_numpy_may_have_another_bit_generator():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        streams = RandomState()
        assert not streams.has_moved()
        first = np.random.rand()
        streams.restore()
        assert np.random.rand() == first
    finally:
        np.random.set_bit_generator(usual)
