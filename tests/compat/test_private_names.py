"""The private names of other libraries stay in `compat`, where they are checked."""

import ast
import re
from pathlib import Path

import torch

import memsave_fx
from memsave_fx.compat import features

ROOT = Path(memsave_fx.__file__).parent
TREES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")
}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
PYTHONS = {
    *("_replace", "_asdict", "_fields", "_make", "_getframe", "_current_frames", "_value_"),
    *("_operator", "_find_and_load"),
}
NOT_NAMES = {"_ids", "_hooks", "_pad", "_constant", "_model", "_linalg_", "_once"}  # parts of some
# The names in `compat` that a feature's `works` tries, and those whose loss does no harm.
TRIED = """
    _FrameAction _FrameExecStrategy _call_function _method_register_hook _is_param _sequence_nr
    _raw _raw_saved_ _compiled_call_impl _parameters _buffers _modules _non_persistent_buffers_set
    _forward_hooks _forward_pre_hooks _backward_pre_hooks _global _cache _cache_enabled
    _get_ _set_ _sdp_enabled _set_sdp_use_ _ChunkedLogProbFunction
    _inner_training_loop _load_from_checkpoint _load_best_model _load_optimizer_and_scheduler
    _save_checkpoint _run_epoch _clip_grad_norm _get_grad_norm
"""
HARMLESS = "_assert _is_fx_tracing_flag _utils _memsave_blanks _input_metadata"


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.keyword(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


TORCHS = {*dir(torch.nn.Module()), *dir(torch.Tensor)}  # which are ours only in their own file
OWN = {name for tree in TREES.values() for name in defined_in(tree)} - TORCHS | PYTHONS


def imports(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from (home + alias.name for alias in node.names)


def foreign_names(tree):
    """With their lines. A kernel's name in a string is data: an unknown kernel is met with care."""
    own = OWN | {*defined_in(tree)}
    for node in ast.walk(tree):
        names = [part for path in imports(node) for part in path.split(".")]
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        elif isinstance(node, ast.Constant) and PRIVATE.fullmatch(text := str(node.value)):
            names += [] if text in NOT_NAMES or hasattr(torch.ops.aten, text) else [text]
        yield from ((node.lineno, n) for n in names if PRIVATE.fullmatch(n) and n not in own)


def test_no_private_name_is_used_outside_compat():
    outside = {file: tree for file, tree in TREES.items() if not file.startswith("compat/")}
    assert not [(file, *use) for file, tree in outside.items() for use in foreign_names(tree)]


def test_each_way_to_use_one_is_seen():
    code = "import a._b\nfrom c import _d\ne._f\ngetattr(g, '_h', None)\nself._mine = 1"
    names = {name for _, name in foreign_names(ast.parse(code))}
    assert names == {"_b", "_d", "_f", "_h"}


def test_every_private_name_in_compat_is_checked():
    paths = (name for feature in features.FEATURES for name in features.names_of(feature))
    checked = {part for path in paths for part in re.split("[.:]", path)}
    inside = (tree for file, tree in TREES.items() if file.startswith("compat/"))
    used = {name for tree in inside for _, name in foreign_names(tree)}
    assert not sorted(used - checked - {*TRIED.split(), *HARMLESS.split()})


def test_nothing_imports_unittest():
    paths = (path for tree in TREES.values() for node in ast.walk(tree) for path in imports(node))
    assert not [path for path in paths if path.split(".")[0] in ("unittest", "mock")]
