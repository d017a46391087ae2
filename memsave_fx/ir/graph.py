"""A captured graph, bound to the live attributes of a model."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from memsave_fx.compat import private

# Keys of a node's `meta`.
OPAQUE = "memsave_opaque"  # why a module is called whole
FIXED = "memsave_fixed"  # on an input that cannot change in any way that matters to a plan
NUMBER = "memsave_number"  # on a node whose result is a number: true if no size depends on it
SIZES = "memsave_sizes"  # on an input with open sizes: the formulas of its shape, then its strides
COMMENT = "memsave_comment"  # what a rewritten node saves
BODY = "memsave_body"  # of the module that a checkpoint runs: its graph, with our notes

_IN_PLACE = re.compile(r".*[^_]_|setitem|i(add|sub|mul|truediv|and|or)")

MODEL = "_model"  # a target that starts with this is a path from the model itself


def target_of(path: str) -> str:
    """The target that reaches `path` of the model, even where a module has such a name itself."""
    name = path.partition(".")[0]
    is_taken = name in ("meta", "bound") or hasattr(fx.GraphModule, name)
    return f"{MODEL}.{path}".rstrip(".") if is_taken or not path else path


@dataclass(frozen=True, eq=False)
class Graph:
    """Its targets name `extras`, or else attributes of `model`, which are read at every call."""

    model: nn.Module
    body: fx.Graph
    extras: dict[str, Any] = field(default_factory=dict)

    def fetch(self, target: Any) -> Any:
        head, *rest = target.split(".")
        if head in self.extras:
            return functools.reduce(getattr, rest, self.extras[head])
        return functools.reduce(getattr, rest if head == MODEL else [head, *rest], self.model)

    def attributes(self) -> Iterator[Tensor]:
        """The tensors that it reads from the model, and those of the modules that it calls."""
        for node in self.body.nodes:
            if node.op == "call_module":
                yield from self.fetch(node.target).parameters()
            elif node.op == "get_attr" and isinstance(value := self.fetch(node.target), Tensor):
                yield value

    def copy(self) -> Graph:
        """One to edit. Nodes keep their names, by which plans refer to them."""
        body, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.body.nodes:
            copies[node] = body.node_copy(node, copies.__getitem__)
            copies[node].name = node.name
        return Graph(self.model, body, dict(self.extras))

    def add(self, extra: Any, *words: Any) -> str:
        """Returns its target, such as `recompute_layer1_0_relu`."""
        name = stem = re.sub(r"[^0-9A-Za-z]+", "_", "_".join(map(str, words))).strip("_")
        self._counts[stem] += 1
        name += f"__{self._counts[stem]}" * (self._counts[stem] > 1)
        self.extras[name] = extra
        return name

    @functools.cached_property
    def _counts(self) -> Counter[str]:
        return Counter()

    @functools.cached_property
    def enables_gradients(self) -> bool:
        switches = self.body.find_nodes(op="call_function", target=private.set_grad_enabled)
        return any(node.args[0] for node in switches)

    @functools.cached_property
    def writes_inputs(self) -> bool:
        """As far as the names of its ops show, on the inputs or on what is taken from them."""
        taken = set(self.body.find_nodes(op="placeholder"))
        for node in self.body.nodes:
            if node.args and isinstance(node.args[0], fx.Node) and node.args[0] in taken:
                name = str(getattr(node.target, "__name__", node.target))
                if _IN_PLACE.fullmatch(name):
                    return True
                taken.update([node] * (name in ("getitem", "view", "narrow", "select", "detach")))
        return False

    def __str__(self) -> str:
        return str(self.body)
