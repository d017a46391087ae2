"""The options that every way in takes, and their checks."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import psutil
from torch import nn

from memsave_fx.compat import features, private
from memsave_fx.errors import OptionError
from memsave_fx.ir.budget import Budget

NAMES = (
    *("conv", "linear", "batch_norm", "relu", "dropout", "pool", "pad", "fft"),
    *("recompute", "tile"),
)
"""The rules and passes that `only` and `skip` choose among."""

OPTIONS = (
    *("budget", "memory", "strict", "offload", "only", "skip", "exclude"),
    *("compiler", "inductor_mode", "verbose"),
)
VARIABLES = {"budget": "MEMSAVE_BUDGET", "memory": "MEMSAVE_MEMORY"}
STRICT_VARIABLE = "MEMSAVE_STRICT"
_NO = ("false", "none", "no", "off", "0")
_NO_FOLDER = re.compile(r"true|yes|on|1|auto|disk|nvme|ssd|host|ram|gpu|(cpu|cuda|mps|xpu)(:\d+)?")
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


@dataclass(frozen=True)
class Options:
    enabled: frozenset[str] = frozenset(NAMES)
    exclude: tuple[str, ...] = ()
    verbose: bool = False
    budget: Budget | None = None
    compiler: str = "eager"
    inductor_mode: str | None = None
    memory: int | Literal["auto"] | None = None
    offload: str | None = None  # "cpu", or a directory
    strict: bool = True

    @classmethod
    def for_training(cls, given: Mapping[str, Any], others: tuple[str, ...] = ()) -> Options:
        """With the limits of the environment, if none is given. `others` are as for `parse`."""
        if given.get("budget") is None and given.get("memory") is None:
            given = {**given, **_limits_of_environment()}
            if given.get("strict") is None and _variable(STRICT_VARIABLE).lower() in _NO:
                given = {**given, "strict": False}
        return cls.parse(given, others)

    @classmethod
    def parse(cls, given: Mapping[str, Any], others: tuple[str, ...] = ()) -> Options:
        """`others` are the caller's own arguments, which the message for an unknown one lists."""
        _check_known("option", given, (*OPTIONS, *others))
        only = NAMES if given.get("only") is None else _strings("only", given["only"])
        skip = _strings("skip", given.get("skip"))
        _check_known("name in `only`", only, NAMES)
        _check_known("name in `skip`", skip, NAMES)
        exclude = _strings("exclude", given.get("exclude"))
        budget, memory = _limits(given.get("budget"), given.get("memory"))
        compiler, mode = given.get("compiler") or "eager", given.get("inductor_mode")
        _check_known("compiler", [compiler], ("eager", "inductor"))
        off = features.check(budget is not None or memory is not None, compiler == "inductor")
        if "inductor" in off:
            compiler, mode = "eager", None
        if mode is not None:
            _check_known("`inductor_mode`", [mode], private.inductor_modes())
            if compiler != "inductor":
                raise OptionError('`inductor_mode` has no effect without compiler="inductor".')
        enabled = frozenset(() if "all" in off else only).difference(skip, off)
        return cls(
            enabled,
            exclude,
            _flag("verbose", given, default=False),
            budget,
            compiler,
            mode,
            memory,
            _place(given.get("offload")),
            _flag("strict", given, default=True),
        )

    def to_dict(self) -> dict[str, Any]:
        """What `parse` would turn into these options, in this release or one with more rules."""
        skip = [name for name in NAMES if name not in self.enabled]
        budget = self.budget and self.budget.spelled()
        others = {name: getattr(self, name) for name in ("compiler", "inductor_mode", "verbose")}
        others |= {name: value for name in ("memory", "offload") if (value := getattr(self, name))}
        others |= {} if self.strict else {"strict": False}
        return {"budget": budget, "skip": skip, "exclude": [*self.exclude], **others}

    @property
    def has_limit(self) -> bool:
        return bool(self.budget) or self.memory is not None

    def without_inductor(self) -> Options:
        return replace(self, compiler="eager", inductor_mode=None)

    def excludes(self, path: str) -> bool:
        """Whether `exclude` names the module at `path`, or one that contains it."""
        if not self.exclude:
            return False
        parts = path.split(".") if path else []
        paths = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        return any(_matches(path, pattern) for path in paths for pattern in self.exclude)

    def check_exclude(self, models: Iterable[nn.Module]) -> None:
        """Raises unless each pattern matches a module of one of `models`."""
        paths = {path: None for m in models for path, _ in m.named_modules(remove_duplicate=False)}
        for pattern in self.exclude:
            if not any(_matches(path, pattern) for path in paths):
                nearest = difflib.get_close_matches(pattern, filter(None, paths), 5, cutoff=0)
                raise OptionError(
                    f"`exclude` has {pattern!r}, which matches no module. Use paths from "
                    f"`model.named_modules()`, such as: {', '.join(nearest) or repr('')}."
                )

    def for_model(self, model: nn.Module) -> Options:
        """Checks `exclude` against `model`, and extends it to modules that have a second path."""
        if not self.exclude:
            return self
        self.check_exclude([model])
        modules = dict(model.named_modules(remove_duplicate=False))
        excluded = {id(module) for path, module in modules.items() if self.excludes(path)}
        others = (p for p, m in modules.items() if id(m) in excluded and not self.excludes(p))
        return replace(self, exclude=(*self.exclude, *others))


def _flag(name: str, given: Mapping[str, Any], default: bool) -> bool:
    if (value := given.get(name)) not in (True, False, None):
        raise OptionError(f"`{name}` must be True or False, not {value!r}.")
    return default if value is None else bool(value)


def _variable(name: str) -> str:
    """Quotes stay in a value that comes from Docker's file of variables, or from Windows' `set`."""
    return os.environ.get(name, "").strip().strip("\"'")


def _limits_of_environment() -> dict[str, str]:
    found = {name: value for name, variable in VARIABLES.items() if (value := _variable(variable))}
    try:
        _limits(found.get("budget"), found.get("memory"))
    except OptionError as error:
        raise OptionError(f"{' and '.join(map(VARIABLES.__getitem__, found))}: {error}") from None
    return found


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _limits(budget: Any, memory: Any) -> tuple[Budget | None, Any]:
    if _is_auto(budget):
        budget, memory = None, "auto" if memory is None else memory
    parsed = None if budget is None else Budget.parse(budget)
    if memory is None:
        return parsed, None
    if parsed and parsed.nbytes is None:
        raise OptionError("Beside `memory`, a `budget` must be a size. Give one of the two.")
    if _is_auto(memory):
        return parsed, "auto"
    with contextlib.suppress(OptionError):
        if size := Budget.parse(memory).nbytes:
            return parsed, size
    raise OptionError(
        f'Cannot read the memory {memory!r}. Give a size, such as "24GiB", or "auto".'
    )


def _place(offload: Any) -> str | None:
    if offload is None or offload is False:
        return None
    text = os.fsdecode(offload).strip() if isinstance(offload, str | os.PathLike) else ""
    if not text:
        raise OptionError(f'`offload` must be False, "cpu" or a directory, not {offload!r}.')
    if isinstance(offload, str) and text.lower() == "cpu":
        return "cpu"
    if isinstance(offload, str) and text.lower() in _NO:
        return None
    if isinstance(offload, str) and _NO_FOLDER.fullmatch(text.lower()):
        raise OptionError(
            f'`offload` says where tensors go: "cpu" or a directory, not {offload!r}. For a '
            f'directory of that name, write "./{text}".'
        )
    path = Path(text).expanduser().resolve()
    there = next(folder for folder in (path, *path.parents) if folder.exists())
    if not there.is_dir() or not os.access(there, os.W_OK):
        raise OptionError(f"Cannot offload to {path}, as {there} is no directory to write in.")
    mounts = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    kind = next((mounts[folder] for folder in (there, *there.parents) if folder in mounts), None)
    if kind in _IN_MEMORY:
        raise OptionError(
            f"{path} is itself in memory ({kind}), so offloading to it would free nothing. "
            "Give a directory on a disk."
        )
    return str(path)


def _matches(path: str, pattern: str) -> bool:
    return path == pattern or fnmatchcase(path, pattern)


def _strings(option: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    if isinstance(value, str):
        return (value,)
    if isinstance(value, Iterable) and not isinstance(value, nn.Module):
        values = tuple(value)
        if all(isinstance(item, str) for item in values):
            return values
    raise OptionError(f"`{option}` must be a string or a list of strings, not {value!r}.")


def _check_known(kind: str, given: Iterable[str], known: tuple[str, ...]) -> None:
    for name in given:
        if name not in known:
            raise OptionError(f"Unknown {kind}: {name!r}. The valid ones are: {', '.join(known)}.")
