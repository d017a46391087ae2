"""The options that every way in takes, and their checks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from memsave_fx.compat import private
from memsave_fx.errors import OptionError
from memsave_fx.ir.budget import Budget

NAMES = ("conv", "linear", "batch_norm", "relu", "dropout", "pool", "pad", "recompute", "tile")
"""The rules and passes that `only` and `skip` choose among."""

OPTIONS = ("budget", "only", "skip", "exclude", "compiler", "inductor_mode", "verbose")


@dataclass(frozen=True)
class Options:
    enabled: frozenset[str] = frozenset(NAMES)
    exclude: tuple[str, ...] = ()
    verbose: bool = False
    budget: Budget | None = None
    compiler: str = "eager"
    inductor_mode: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Options:
        _check_known("option", given, OPTIONS)
        only = NAMES if given.get("only") is None else _strings("only", given["only"])
        skip = _strings("skip", given.get("skip"))
        _check_known("name in `only`", only, NAMES)
        _check_known("name in `skip`", skip, NAMES)
        verbose = given.get("verbose", False)
        if verbose not in (True, False, None):
            raise OptionError(f"`verbose` must be True or False, not {verbose!r}.")
        exclude = _strings("exclude", given.get("exclude"))
        budget = None if given.get("budget") is None else Budget.parse(given["budget"])
        compiler, mode = given.get("compiler") or "eager", given.get("inductor_mode")
        _check_known("compiler", [compiler], ("eager", "inductor"))
        if mode is not None:
            _check_known("`inductor_mode`", [mode], private.inductor_modes())
            if compiler != "inductor":
                raise OptionError('`inductor_mode` has no effect without compiler="inductor".')
        enabled = frozenset(only) - frozenset(skip)
        return cls(enabled, exclude, bool(verbose), budget, compiler, mode)

    def to_dict(self) -> dict[str, Any]:
        """What `parse` would turn into these options, in this release or one with more rules."""
        skip = [name for name in NAMES if name not in self.enabled]
        budget = self.budget and self.budget.spelled()
        others = {name: getattr(self, name) for name in ("compiler", "inductor_mode", "verbose")}
        return {"budget": budget, "skip": skip, "exclude": [*self.exclude], **others}

    def without_inductor(self) -> Options:
        return replace(self, compiler="eager", inductor_mode=None)

    def excludes(self, path: str) -> bool:
        """Whether `exclude` names the module at `path`, or one that contains it."""
        if not self.exclude:
            return False
        parts = path.split(".") if path else []
        paths = [".".join(parts[:depth]) for depth in range(len(parts) + 1)]
        return any(_matches(path, pattern) for path in paths for pattern in self.exclude)

    def for_model(self, model: nn.Module) -> Options:
        """Checks `exclude` against `model`, and extends it to modules that have a second path."""
        if not self.exclude:
            return self
        modules = dict(model.named_modules(remove_duplicate=False))
        for pattern in self.exclude:
            if not any(_matches(path, pattern) for path in modules):
                nearest = difflib.get_close_matches(pattern, filter(None, modules), 5, cutoff=0)
                raise OptionError(
                    f"`exclude` has {pattern!r}, which matches no module. Use paths from "
                    f"`model.named_modules()`, such as: {', '.join(nearest) or repr('')}."
                )
        excluded = {id(module) for path, module in modules.items() if self.excludes(path)}
        others = (p for p, m in modules.items() if id(m) in excluded and not self.excludes(p))
        return replace(self, exclude=(*self.exclude, *others))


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
