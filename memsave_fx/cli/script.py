"""`memsave-fx run`: running a script or a module as `python` would."""

from __future__ import annotations

import builtins
import logging
import os
import runpy
import sys
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from memsave_fx.errors import OptionError
from memsave_fx.ir import source
from memsave_fx.options import STRICT_VARIABLE, VARIABLES, Options
from memsave_fx.ways.run import finding_steps


def prepare(flags: Namespace) -> Callable[[], int]:
    """Checks the flags. What it returns runs the script, and gives the exit status."""
    given = {name: getattr(flags, name) for name in ("budget", "memory", "offload")}
    options = Options.for_training(given | {"strict": flags.strict})
    if options.budget is None and options.memory in (None, "auto"):
        options = Options.parse(given | {"budget": None, "memory": "auto", "strict": False})
    words = flags.module or flags.script[flags.script[:1] == ["--"] :]
    if not words:
        raise OptionError("Name a script, or a module after -m: memsave-fx run train.py")
    if not flags.module and not os.path.exists(words[0]):
        raise OptionError(f"There is no file {words[0]}. For a module, write -m {words[0]}.")
    # A way in that the script opens itself, with no limit, takes this one.
    limits = {variable: given[name] or "" for name, variable in VARIABLES.items()}
    limits = limits if any(limits.values()) else {}
    limits |= {} if flags.strict else {STRICT_VARIABLE: "0"}
    start = _run_module if flags.module else _run_path
    return partial(_run, options, limits, start, words)


def _run(options: Options, limits: dict[str, str], start: Callable[[str], Any], words: Any) -> int:
    os.environ.update(limits)
    logging.getLogger("memsave_fx").setLevel(logging.WARNING)  # as the script's log is its own
    sys.argv = list(words)
    try:
        with finding_steps(options):
            start(words[0])
    except Exception as error:
        stack = error.__traceback__
        while stack and source.is_ours(stack.tb_frame.f_code.co_filename):
            stack = stack.tb_next
        sys.excepthook(type(error), error.with_traceback(stack), stack)
        return 1
    return 0


def _run_module(name: str) -> None:
    sys.path[0] = os.getcwd()
    runpy.run_module(name, {"__builtins__": builtins}, run_name="__main__", alter_sys=True)


def _run_path(path: str) -> None:
    """`runpy` would make `__file__` as relative as `sys.argv[0]`, and drop `__main__` too soon."""
    if not os.path.isfile(path):
        del sys.path[0]
        runpy.run_path(path, {"__builtins__": builtins}, run_name="__main__")
        return
    file = os.path.abspath(path)
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__file__=file, __builtins__=builtins, __annotations__={}, __cached__=None)
    main.__loader__ = loader = SourceFileLoader("__main__", file)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))
