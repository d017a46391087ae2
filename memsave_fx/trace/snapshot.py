"""A snapshot of the Python state that a model can reach, to see what changed and to undo it.

Tracing and analysis run the user's code, which must leave no mark; and a trace holds only for as
long as the attributes that it read stay the same.

A model may hold objects on which any operation raises, such as `bool` on an array or `isinstance`
on a dead weak proxy. So objects are told apart by `type` and `is` alone, and a container is read
and written with the methods of its built-in base class.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import operator
import pickle
import random
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memsave_fx.compat import private
from memsave_fx.ir.source import is_model_file, is_user_file

# A model may point at a trainer or a data set. These limits keep the walk out of them.
_MAX_DEPTH = 5
_MAX_LENGTH = 10_000
_MAX_ARRAYS = 2**20  # bytes, of all that one snapshot copies
_FOREIGN = (sys.stdlib_module_names - {"types", "argparse"}) | {"torch", "numpy", "memsave_fx"}
SCALARS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_SCALAR_IDS = frozenset(map(id, SCALARS))
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_STATEFUL = ("ndarray", "array", "bytearray", "Random", "RandomState", "Generator")
_CACHED = type(functools.cache(len))
_MISSING = object()


class Change(NamedTuple):
    owner: nn.Module | None
    name: str  # the attribute of `owner`, or the variable, through which code gets at it
    only_swaps_tensor: bool


@dataclass(eq=False)
class _Variables:
    """Some of the variables of a namespace, as a live collection of their values."""

    names: list[str]
    _get: Callable[[str], Any]
    _put: Callable[[str, Any], None]
    _delete: Callable[[str], None]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Any]:
        return map(self.get, self.names)

    def get(self, name: str) -> Any:
        try:
            return self._get(name)
        except (KeyError, AttributeError, ValueError):  # an unset global, slot or cell
            return _MISSING

    def put(self, name: str, value: Any) -> None:
        with contextlib.suppress(AttributeError, TypeError):  # what is read-only stays as it is
            if value is _MISSING:
                self._delete(name)
            else:
                self._put(name, value)


def _globals(scope: dict[str, Any], names: Collection[str]) -> _Variables:
    return _Variables(list(names), scope.__getitem__, scope.__setitem__, scope.__delitem__)


def _cells(function: FunctionType) -> _Variables:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return _Variables(
        list(cells),
        lambda name: cells[name].cell_contents,
        lambda name, value: setattr(cells[name], "cell_contents", value),
        lambda name: delattr(cells[name], "cell_contents"),
    )


def _slots(item: Any) -> _Variables:
    bases = (base for base in reversed(type(item).__mro__) if "__slots__" in vars(base))
    members = (member for base in bases for member in vars(base).values())
    slots = {m.__name__: m for m in members if type(m) is MemberDescriptorType}
    return _Variables(
        list(slots),
        lambda name: slots[name].__get__(item),
        lambda name, value: slots[name].__set__(item, value),
        lambda name: slots[name].__delete__(item),
    )


def _class_attributes(kind: type) -> _Variables:
    names = (name for name, value in vars(kind).items() if type(name) is str and _is_data(value))
    return _Variables(
        [name for name in names if not (name.startswith("_") and name.endswith("_"))],
        vars(kind).__getitem__,
        functools.partial(type.__setattr__, kind),
        functools.partial(type.__delattr__, kind),
    )


def _inner_state(item: Any, room: int) -> _Variables | None:
    """The state of an array or a generator, which no attribute shows, as one variable of bytes."""
    kind, numpy = type(item), sys.modules.get("numpy")
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    if numpy and kind is numpy.ndarray and item.nbytes <= room and not item.dtype.hasobject:
        get, put = item.copy, functools.partial(numpy.copyto, item)
    elif issubclass(kind, random.Random) and kind.getstate is random.Random.getstate:
        get, put = item.getstate, item.setstate
    elif kind.__module__ == "numpy.random.mtrand":
        get, put = functools.partial(item.get_state, legacy=False), item.set_state
    elif kind.__module__ == "numpy.random._generator":
        bits = item.bit_generator
        get, put = lambda: bits.state, functools.partial(setattr, bits, "state")
    else:
        return None
    latest = b""

    def read(_: str) -> bytes:
        nonlocal latest  # so that a state which has not changed is the very same object
        if (now := pickle.dumps(get())) != latest:
            latest = now
        return latest

    return _Variables(["state"], read, lambda _, state: put(pickle.loads(state)), lambda _: None)


def _has_inner_state(kind: type) -> bool:
    """Whether it is an array, a random generator, a cached function or an iterator but no file."""
    if kind is _CACHED:
        return True
    if any(base.__name__ in _STATEFUL for base in kind.__mro__):
        return kind is not torch.Generator
    return _is_foreign(kind) and _defines(kind, "__next__") and not _defines(kind, "fileno")


class _Items:
    """The items of a list, a set or a deque, whatever its subclass overrides."""

    def __init__(self, container: Any, base: Any) -> None:
        self._container, self._base = container, base

    def __len__(self) -> int:
        return self._base.__len__(self._container)

    def __iter__(self) -> Iterator[Any]:
        return self._base.__iter__(self._container)


class Place:
    """One container, and what it held. It has no `name` if its keys are themselves names."""

    def __init__(self, container: Any, owner: nn.Module | None, name: str | None) -> None:
        self.container, self.owner, self.name = container, owner, name
        self._base = base = _base_of(container)
        if issubclass(base, dict):
            self.values: Any = base.values(container)
        else:
            self.values = container if type(container) is base else _Items(container, base)
        self.saved = self.read()

    def name_of(self, key: Any) -> str:
        return self.name or (key if type(key) is str else "an attribute")

    def read(self) -> dict[Any, Any]:
        if issubclass(self._base, dict):
            return dict(self._base.items(self.container))
        if self._base is _Variables:
            return dict(zip(self.container.names, self.container, strict=True))
        return dict(enumerate(self.values))

    def write(self, contents: dict[Any, Any]) -> None:
        container, base = self.container, self._base
        if base is _Variables:
            for name, value in contents.items():
                container.put(name, value)
        elif issubclass(base, dict):
            for key in self.read().keys() - contents.keys():
                base.__delitem__(container, key)
            for key, value in contents.items():
                base.__setitem__(container, key, value)
        else:
            base.clear(container)
            fill = set.update if base is set else base.extend
            fill(container, contents.values())

    def changes(self) -> Iterator[Change]:
        now = self.read()
        for key in now.keys() | self.saved.keys():
            old, new = self.saved.get(key, _MISSING), now.get(key, _MISSING)
            if old is new or (type(old) is type(new) and _is_scalar(old) and old == new):
                continue
            yield Change(self.owner, self.name_of(key), _is_tensor(old) and _is_tensor(new))


# An object still to be visited, the module and the name through which it is reached, and its depth.
_Visit = tuple[Any, nn.Module | None, str, int]


class Snapshot:
    """What `roots` hold: attributes, containers, and the variables that their code names."""

    def __init__(self, *roots: Any, follow_hooks: bool = False) -> None:
        self.places: list[Place] = []
        self.reached: dict[int, Any] = {}
        self.unwatched: list[Change] = []  # iterators and large arrays, which may change unseen
        self._follow_hooks = follow_hooks
        self._module_classes: set[int] = set()
        self._compiled: list[tuple[Any, nn.Module | None, str]] = []
        self._names: set[str] = set()  # all that the code which is reached mentions
        for namespace, names in private.GLOBAL_STATE:
            self._walk(self._watch(_globals(namespace, names), None, None, _MAX_DEPTH - 1))
        self._walk((root, None, "an argument", 0) for root in roots)
        self._watch_inner_states()
        self._views = [place.values for place in self.places]
        self._remember()

    def _watch_inner_states(self) -> None:
        """Only where the code names the object. Others may be data that another thread fills."""
        room = _MAX_ARRAYS
        for item, owner, name in self._compiled:
            if name not in self._names:
                continue
            if state := _inner_state(item, room):
                self.places.append(Place(state, owner, name))
                room -= getattr(item, "nbytes", 0)
            else:
                self.unwatched.append(Change(owner, name, False))

    def _remember(self) -> None:
        self._lengths = list(map(len, self._views))
        self._values = list(chain.from_iterable(self._views))

    def _walk(self, visits: Iterator[_Visit]) -> None:
        """Depth first, but without recursion, as each of many modules may point at the next."""
        stack = [visits]
        while stack:
            for item, owner, name, depth in stack[-1]:
                if id(item) not in self.reached and not _is_scalar(item):
                    self.reached[id(item)] = item
                    stack.append(self._visit(item, owner, name, depth))
                    break
            else:
                stack.pop()

    def _watch(
        self, container: Any, owner: nn.Module | None, name: str | None, depth: int
    ) -> Iterator[_Visit]:
        """Starts to watch `container`, and returns the visits to its contents."""
        self.places.append(place := Place(container, owner, name))
        return (
            (value, owner, place.name_of(key), depth + 1)
            for key, value in place.saved.items()
            if id(type(value)) not in _SCALAR_IDS
        )

    def _visit(self, item: Any, owner: nn.Module | None, name: str, depth: int) -> Iterator[_Visit]:
        kind = type(item)
        if issubclass(kind, nn.Module):
            yield from self._watch(vars(item), item, None, 0)
            if id(kind) not in self._module_classes:
                self._module_classes.add(id(kind))
                yield from ((function, None, name, 1) for function in methods_run(kind))
                yield kind, item, name, 1
                members = (member for base in kind.__mro__ for member in vars(base).items())
                yield from ((f, None, key, 1) for key, f in members if type(f) is _CACHED)
        elif depth > _MAX_DEPTH or issubclass(kind, (Tensor, ModuleType)):
            return
        elif issubclass(kind, _CONTAINERS):
            is_members = owner is not None and name in private.MEMBER_TABLES
            base = _base_of(item)
            if is_members or base.__len__(item) <= _MAX_LENGTH:
                contents = self._watch(item, owner, None if is_members else name, depth)
                if self._follow_hooks or not name.endswith("_hooks"):
                    yield from contents
            if kind is not base:
                yield from self._visit_attributes(item, owner, name, depth)
        elif issubclass(kind, tuple):
            for value in islice(tuple.__iter__(item), _MAX_LENGTH):
                yield value, owner, name, depth + 1
        elif kind is functools.partial:
            yield (item.func, *item.args, item.keywords), owner, name, depth
        elif kind is MethodType:
            yield (item.__self__, item.__func__), owner, name, depth
        elif kind is FunctionType:
            yield from self._visit_function(item, name, depth)
        elif not issubclass(kind, type):
            yield from self._visit_attributes(item, owner, name, depth)
        elif not _is_foreign(item):
            yield from self._watch(_class_attributes(item), owner, None, depth)

    def _visit_attributes(
        self, item: Any, owner: nn.Module | None, name: str, depth: int
    ) -> Iterator[_Visit]:
        if _has_inner_state(type(item)):
            self._compiled.append((item, owner, name))
        if _is_foreign(type(item)):
            return
        if (attributes := _dict_of(item)) is not None:
            yield from self._watch(attributes, owner, name, depth)
        if slots := _slots(item):
            yield from self._watch(slots, owner, name, depth)

    def _visit_function(self, function: FunctionType, name: str, depth: int) -> Iterator[_Visit]:
        code, scope = function.__code__, function.__globals__
        if not is_user_file(code.co_filename):
            yield getattr(function, "__wrapped__", None), None, name, depth
            return
        self._names |= (named := names_in(code))
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        yield from ((value, None, name, depth + 1) for value in defaults)
        names = [name for name in named if name in scope or name in _globals_set(code)]
        imported = (vars(scope[name]) for name in names if _is_users_module(scope.get(name)))
        others = [_globals(other, named & other.keys()) for other in imported]
        for variables in (_cells(function), _globals(scope, names), *others):
            found = dict(zip(variables.names, variables, strict=True))
            variables.names = [name for name, value in found.items() if _is_data(value)]
            if variables:
                self.places.append(Place(variables, None, None))
            yield from ((value, None, name, depth + 1) for name, value in found.items())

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
        return [value for value in self._values if _is_tensor(value)]

    def replace_tensors(self, convert: Callable[[Tensor], Tensor]) -> None:
        def replaced(value: Any) -> Any:
            if type(value) is tuple and any(map(_is_tensor, value)):
                return tuple(map(replaced, value))
            return convert(value) if _is_tensor(value) else value

        for place in self.places:
            contents = {key: replaced(value) for key, value in place.saved.items()}
            if any(map(operator.is_not, contents.values(), place.saved.values())):
                place.write(contents)

    def has_hooks(self) -> bool:
        return any(any(private.hook_tables(module)) for module in self.modules())

    def modules(self) -> list[nn.Module]:
        """Those that can be called: a module has no hook tables until its `__init__` has run."""
        modules = (item for item in self.reached.values() if issubclass(type(item), nn.Module))
        return [module for module in modules if private.HOOK_TABLES[0] in vars(module)]


def _is_scalar(value: Any) -> bool:
    return id(type(value)) in _SCALAR_IDS


def _is_tensor(value: Any) -> bool:
    return issubclass(type(value), Tensor)


def _is_users_module(value: Any) -> bool:
    if type(value) is not ModuleType or value.__name__.partition(".")[0] in _FOREIGN:
        return False
    return is_user_file(vars(value).get("__file__") or value.__name__)


def _is_foreign(kind: type) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _FOREIGN


def _defines(kind: type, name: str) -> bool:
    return any(name in vars(base) for base in kind.__mro__)


def _is_data(value: Any) -> bool:
    is_code = callable(value) or _defines(type(value), "__get__") or type(value) is ModuleType
    return not is_code or issubclass(type(value), nn.Module)


def _base_of(container: Any) -> Any:
    for base in _CONTAINERS:
        if issubclass(type(container), base):
            return base
    return _Variables


def _dict_of(item: Any) -> dict[Any, Any] | None:
    with contextlib.suppress(Exception):  # `__dict__` may be a property
        if _defines(type(item), "__dict__") and issubclass(type(found := vars(item)), dict):
            return found
    return None


def _function_of(member: Any) -> FunctionType | None:
    """The function behind a method or a property, without its decorators."""
    if _is_data(member):
        return None
    with contextlib.suppress(Exception):  # a callable object may have a `__getattr__`
        function = inspect.unwrap(getattr(member, "fget", member))
        if type(function) is FunctionType:
            return function
    return None


@functools.lru_cache(maxsize=4096)
def _globals_set(code: CodeType) -> frozenset[str]:
    if dis.opmap["STORE_GLOBAL"] not in code.co_code[::2]:
        return frozenset()
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL")


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes and variables that `code` names; `a[i] = b` counts as `__setitem__`."""
    names = {*code.co_names, *code.co_freevars}
    if dis.opmap["STORE_SUBSCR"] in code.co_code[::2]:
        names.add("__setitem__")
    return frozenset(names).union(*(names_in(c) for c in code.co_consts if type(c) is CodeType))


def methods_run(kind: type, ignore: Collection[Any] = ()) -> list[FunctionType]:
    """`forward`, and the methods and properties that it names, directly or not."""
    methods = []
    pending, seen = ["forward"], {"forward", "__init__"}
    while pending:
        name = pending.pop()
        for base in kind.__mro__:
            function = _function_of(vars(base)[name]) if name in vars(base) else None
            if function is None or any(function is ignored for ignored in ignore):
                continue
            if is_model_file(function.__code__.co_filename):
                methods.append(function)
                pending += names_in(function.__code__) - seen
                seen |= names_in(function.__code__)
    return methods


def unwatched_name(module: nn.Module, state: Snapshot) -> str | None:
    """The name by which the code of `module` itself gets at something that `state` cannot watch."""
    methods = methods_run(type(module)) if state.unwatched else []
    for owner, name, _ in state.unwatched:
        is_named = any(name in names_in(method.__code__) for method in methods)
        if is_named and (owner is None or any(part is owner for part in module.modules())):
            return name
    functions = *methods, *filter(callable, vars(module).values())
    through_variables = Snapshot(*functions).unwatched if state.unwatched else []
    return next((change.name for change in through_variables), None)


class RandomState:
    """The state of the generators of Python, NumPy and torch on the host."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy.random")
        self._python = random.getstate()
        self._numpy = numpy.get_state(legacy=False) if numpy else None
        self._torch, self._seed = _state_of(torch.default_generator), torch.initial_seed()

    def has_moved(self) -> bool:
        """Whether code that ran on fake tensors or proxies since then has drawn or seeded."""
        return self._has_python_moved() or self._has_torch_moved()

    def _has_python_moved(self) -> bool:
        numpy = self._numpy and sys.modules["numpy.random"].get_state(legacy=False)
        return random.getstate() != self._python or pickle.dumps(numpy) != pickle.dumps(self._numpy)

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
