"""From the name of a model to a function that builds it, with random weights."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import operator
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from memsave_fx.errors import OptionError
from memsave_fx.ir import source

SPELLINGS = "torchvision:NAME, timm:NAME, hf:NAME, package.module:factory or file.py:factory"
Factory = Callable[[], Any]


def find_factory(spec: str) -> Factory:
    library, _, name = spec.partition(":")
    if library in _LIBRARIES and name:
        return _LIBRARIES[library](name)
    place, _, name = spec.rpartition(":")
    if not place or not name:
        is_hub_name = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", spec) and not spec.endswith(".py")
        hint = f" For one from the Hugging Face Hub, write hf:{spec}." if is_hub_name else ""
        raise OptionError(f"Cannot read the model {spec!r}.{hint} Give {SPELLINGS}.")
    module = _run_file(Path(place)) if place.endswith(".py") else _import_own(place)
    try:
        found = operator.attrgetter(name)(module)
    except AttributeError:
        raise _unknown(place, name, vars(module)) from None
    if not callable(found) or (hasattr(found, "forward") and not isinstance(found, type)):
        raise OptionError(f"{spec} is no factory. Name a function or a class that makes the model.")
    return found


def _unknown(place: str, name: str, known: Iterable[str]) -> OptionError:
    nearest = difflib.get_close_matches(name, [k for k in known if k[0] != "_"], 3, cutoff=0)
    return OptionError(f"{place} has no {name!r}. The nearest are: {', '.join(nearest)}.")


def _library(name: str) -> Any:
    if importlib.util.find_spec(name) is None:
        raise OptionError(f"This model needs {name}: pip install {name}")
    return importlib.import_module(name)


def _import_own(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` would
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise OptionError(f"Cannot import {name}: {error}. Give {SPELLINGS}.") from None


def _run_file(path: Path) -> ModuleType:
    name = f"_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise OptionError(f"There is no file {path}.")
    sys.path.insert(0, str(path.resolve().parent))  # as running it would
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _torchvision(name: str) -> Factory:
    models = _library("torchvision").models
    if name.lower() not in models.list_models():
        raise _unknown("torchvision", name, models.list_models())
    composite = (models.list_models(family) for family in (models.detection, models.segmentation))
    has_backbone = any(name.lower() in names for names in composite)
    return partial(models.get_model, name, **({"weights_backbone": None} if has_backbone else {}))


def _timm(name: str) -> Factory:
    timm = _library("timm")
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        raise _unknown("timm", name, timm.list_models())
    return partial(timm.create_model, name)


def _hugging_face(name: str) -> Factory:
    """Only the configuration is read: of a repository, a folder, a file or a model type."""
    transformers = _library("transformers")
    transformers.logging.set_verbosity_error()
    try:
        if name in transformers.CONFIG_MAPPING and not os.path.exists(name):
            config = transformers.AutoConfig.for_model(name)
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OptionError(
            f"Cannot read the configuration of {name!r} ({source.summary(error)}). Give a "
            "repository that you can reach, a folder with a config.json, or a type such as llama."
        ) from None
    config.use_cache = False
    for architecture in config.architectures or ():
        if hasattr(transformers, architecture):
            return partial(getattr(transformers, architecture), config)
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    return partial(auto.from_config, config)


_LIBRARIES = {"torchvision": _torchvision, "timm": _timm, "hf": _hugging_face}
