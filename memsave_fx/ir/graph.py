"""A graph bound to the live attributes of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from memsave_fx.compat import private

OPAQUE = "memsave_opaque"  # why a module is called whole


def target_of(path: str) -> str:
    """The target that reaches `path` of the model, even where a graph has such a name itself."""
    name = path.partition(".")[0]
    is_taken = name == "meta" or hasattr(BoundGraph, name)
    return f"_model.{path}".rstrip(".") if is_taken or not path else path


class BoundGraph(fx.GraphModule):
    """Unlike a plain `GraphModule` it copies nothing: it reads from `model` at every call."""

    def __init__(self, model: nn.Module, graph: fx.Graph, extras: Mapping[str, Any]) -> None:
        super().__init__(nn.Module(), fx.Graph(), "Rewritten")
        vars(self).update(extras, _model=model, _extras=extras)
        vars(self).update({name: getattr(model, name) for name in private.SHARED_TABLES})
        self.graph = graph
        self.enables_gradients = any(
            node.args[0]
            for node in graph.find_nodes(op="call_function", target=private.set_grad_enabled)
        )

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self) or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._model, name)

    def copy_graph(self) -> fx.Graph:
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in self.graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].name = node.name  # which is how plans refer to it
        return graph

    def with_graph(self, graph: fx.Graph, **extras: Any) -> BoundGraph:
        return BoundGraph(self._model, graph, {**self._extras, **extras})
