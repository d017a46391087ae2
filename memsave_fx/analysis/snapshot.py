"""A snapshot of the Python state that a model can reach, to see what changed and to undo it.

Tracing and analysis run the user's code, which must leave no mark; and a trace holds only for as
long as the attributes that it read stay the same.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.ir.source import is_model_file, is_user_file

# A model may point at a trainer or a data set. These limits keep the walk out of them.
_MAX_DEPTH = 5
_MAX_LENGTH = 10_000
_FOREIGN = (sys.stdlib_module_names - {"types", "argparse"}) | {"torch", "numpy", "memsave_fx"}
SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_MISSING = object()


class Change(NamedTuple):
    owner: nn.Module | None
    name: str  # the attribute of `owner`, or the variable, through which code gets at it
    only_swaps_tensor: bool


class _Variables:
    """Some of the variables of a namespace, as a live collection of their values."""

    def __init__(
        self, names: list[str], get: Callable[..., Any], put: Callable[[str, Any], None]
    ) -> None:
        self.names, self.get, self.put = names, get, put

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        return (self.get(name, _MISSING) for name in self.names)


class Place:
    """One container, and what it held. It has no `name` if its keys are themselves names."""

    def __init__(self, container: Any, owner: nn.Module | None, name: str | None) -> None:
        self.container, self.owner, self.name = container, owner, name
        self.values = container.values() if isinstance(container, dict) else container
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        if isinstance(self.container, dict):
            return dict(self.container.items())
        if isinstance(self.container, _Variables):
            return dict(zip(self.container.names, self.container, strict=True))
        return dict(enumerate(self.container))

    def write(self, contents: dict[Any, Any]) -> None:
        if isinstance(self.container, _Variables):
            for name, value in contents.items():
                self.container.put(name, value)
        elif isinstance(self.container, dict):
            for key in self.container.keys() - contents.keys():
                del self.container[key]
            for key, value in contents.items():
                self.container[key] = value
        else:
            self.container.clear()
            fill = getattr(self.container, "extend", None) or self.container.update
            fill(contents.values())

    def changes(self) -> Iterator[Change]:
        now = self.read()
        for key in now.keys() | self.saved.keys():
            old, new = self.saved.get(key, _MISSING), now.get(key, _MISSING)
            if old is new or (type(old) is type(new) in SCALARS and old == new):
                continue
            swap = all(issubclass(type(value), Tensor) for value in (old, new))
            yield Change(self.owner, self.name or key, swap)


class Snapshot:
    """What `roots` hold: attributes, containers, and the variables that their code names."""

    def __init__(self, *roots: Any, follow_hooks: bool = False) -> None:
        self.places: list[Place] = []
        self.reached: dict[int, Any] = {}
        self._follow_hooks = follow_hooks
        for namespace, names in private.GLOBAL_STATE:
            self._watch(_Variables(list(names), namespace.get, namespace.__setitem__), None, None)
            for name in names:
                self._visit(namespace[name], None, name, _MAX_DEPTH)
        for root in roots:
            self._visit(root, None, "an argument", 0)
        self._views = [place.values for place in self.places]
        self._remember()

    def _remember(self) -> None:
        self._lengths = list(map(len, self._views))
        self._values = list(chain.from_iterable(self._views))

    def _watch(self, container: Any, owner: nn.Module | None, name: str | None) -> Place:
        self.places.append(Place(container, owner, name))
        return self.places[-1]

    def _descend(self, place: Place, depth: int) -> None:
        for key, value in place.saved.items():
            self._visit(value, place.owner, place.name or key, depth + 1)

    def _visit(self, item: Any, owner: nn.Module | None, name: str, depth: int) -> None:
        kind = type(item)
        if kind in SCALARS or id(item) in self.reached:
            return
        self.reached[id(item)] = item
        if issubclass(kind, nn.Module):
            self._descend(self._watch(vars(item), item, None), 0)
            for function in methods_run(kind):
                self._visit(function, None, name, 1)
            self._visit(kind, item, name, 1)
        elif depth > _MAX_DEPTH or issubclass(kind, Tensor | ModuleType):
            return
        elif issubclass(kind, dict | list | set | deque):
            is_members = owner is not None and name in private.MEMBER_TABLES
            if is_members or len(item) <= _MAX_LENGTH:
                place = self._watch(item, owner, None if is_members else name)
                if self._follow_hooks or not name.endswith("_hooks"):
                    self._descend(place, depth)
        elif issubclass(kind, tuple):
            for value in item[:_MAX_LENGTH]:
                self._visit(value, owner, name, depth + 1)
        elif kind is functools.partial:
            self._visit((item.func, *item.args, item.keywords), owner, name, depth)
        elif kind is MethodType:
            self._visit((item.__self__, item.__func__), owner, name, depth)
        elif kind is FunctionType:
            self._visit_function(item, depth)
        elif issubclass(kind, type):
            if not _is_foreign(item):
                names = [k for k, v in vars(item).items() if k[0] != "_" and _is_data(v)]
                variables = _Variables(names, vars(item).get, functools.partial(setattr, item))
                self._descend(self._watch(variables, owner, None), depth)
        elif not _is_foreign(kind) and type(inspect.getattr_static(item, "__dict__", 0)) is not int:
            self._descend(self._watch(vars(item), owner, name), depth)

    def _visit_function(self, function: FunctionType, depth: int) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

        def get_cell(name: str, default: Any) -> Any:
            return default if cells[name] == CellType() else cells[name].cell_contents

        def put_cell(name: str, value: Any) -> None:
            cells[name].cell_contents = value

        if not is_user_file(function.__code__.co_filename):
            self._visit(getattr(function, "__wrapped__", None), None, "", depth)
            return
        scope = function.__globals__
        for names, get, put in (
            (cells, get_cell, put_cell),
            (names_in(function.__code__), scope.get, scope.__setitem__),
        ):
            found = {name: value for name in names if (value := get(name, scope)) is not scope}
            if data := [name for name, value in found.items() if _is_data(value)]:
                self._watch(_Variables(data, get, put), None, None)
            for name, value in found.items():
                self._visit(value, None, name, depth + 1)

    def _is_identical(self) -> bool:
        return self._lengths == list(map(len, self._views)) and all(
            map(operator.is_, self._values, chain.from_iterable(self._views))
        )

    def changes(self) -> list[Change]:
        if self._is_identical():
            return []
        return [change for place in self.places for change in place.changes()]

    def accept_changes(self) -> None:
        for place in self.places:
            place.saved = place.read()
        self._remember()

    def restore(self) -> None:
        if not self._is_identical():
            for place in self.places:
                if any(place.changes()):
                    place.write(place.saved)

    def tensors(self) -> list[Tensor]:
        return [value for value in self._values if issubclass(type(value), Tensor)]

    def replace_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        def replaced(value: Any) -> Any:
            if type(value) is tuple and any(isinstance(item, Tensor) for item in value):
                return tuple(map(replaced, value))
            return convert(value) if isinstance(value, Tensor) else value

        for place in self.places:
            contents = {key: replaced(value) for key, value in place.saved.items()}
            if any(map(operator.is_not, contents.values(), place.saved.values())):
                place.write(contents)

    def has_hooks(self) -> bool:
        return any(any(private.hook_tables(module)) for module in self.modules())

    def modules(self) -> list[nn.Module]:
        return [item for item in self.reached.values() if issubclass(type(item), nn.Module)]


def _is_foreign(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _FOREIGN


def _is_data(value: Any) -> bool:
    is_code = callable(value) or hasattr(type(value), "__get__") or type(value) is ModuleType
    return not is_code or issubclass(type(value), nn.Module)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and variables that `code` names; `a[i] = b` counts as `__setitem__`."""
    names = {*code.co_names, *code.co_freevars}
    if dis.opmap["STORE_SUBSCR"] in code.co_code[::2]:
        names.add("__setitem__")
    return frozenset(names).union(*(names_in(c) for c in code.co_consts if type(c) is CodeType))


def methods_run(kind: type, ignore: Collection[Any] = ()) -> list[FunctionType]:
    """`forward`, and the methods and properties that it names, directly or not."""
    methods, pending, seen = [], ["forward"], {"forward", "__init__"}
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            member = vars(base).get(name)
            function = member and inspect.unwrap(getattr(member, "fget", member))
            if type(function) is not FunctionType or function in ignore:
                continue
            if is_model_file(function.__code__.co_filename):
                methods.append(function)
                pending += names_in(function.__code__) - seen
                seen |= names_in(function.__code__)
    return methods


class RandomState:
    """The state of the generators of Python, NumPy and torch on the host."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy.random")
        self._python = random.getstate()
        self._numpy = numpy.get_state() if numpy else None
        self._torch, self._seed = _state_of(torch.default_generator), torch.initial_seed()

    def has_moved(self) -> bool:
        """Whether code that ran on fake tensors or proxies since then has drawn or seeded."""
        return self._has_python_moved() or self._has_torch_moved()

    def _has_python_moved(self) -> bool:
        numpy = self._numpy and sys.modules["numpy.random"].get_state()
        keys = (state and (state[1].tobytes(), *state[2:]) for state in (numpy, self._numpy))
        return random.getstate() != self._python or operator.ne(*keys)

    def _has_torch_moved(self) -> bool:
        if (state := _state_of(torch.default_generator)) == self._torch:
            return False
        # Such code runs no kernel, so it can only seed. Any draw is another thread's, and stands.
        seed = torch.initial_seed()
        is_seeded = seed != self._seed or state == _state_of(torch.Generator().manual_seed(seed))
        return is_seeded or threading.active_count() == 1

    def restore(self) -> None:
        if self._has_python_moved():
            random.setstate(self._python)
            if self._numpy:
                sys.modules["numpy.random"].set_state(self._numpy)
        if self._has_torch_moved():
            with private.no_dispatch_modes(), private.no_torch_function():
                torch.set_rng_state(torch.frombuffer(bytearray(self._torch), dtype=torch.uint8))


def _state_of(generator: torch.Generator) -> bytes:
    with private.no_dispatch_modes(), private.no_torch_function():
        return bytes(generator.get_state().tolist())


@contextlib.contextmanager
def preserved(*roots: Any) -> Iterator[Snapshot]:
    """Undoes what the block does to the Python state of `roots`, and to the random streams.

    One thread at a time is in such a block, as tracing swaps parts of torch while it runs.
    """
    with private.compile_lock():
        snapshot, streams = Snapshot(*roots, follow_hooks=True), RandomState()
        try:
            yield snapshot
        finally:
            snapshot.restore()
            streams.restore()
