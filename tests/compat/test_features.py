"""On a torch that has lost or changed a private name, memsave says what is off."""

import contextlib
import copy
import gc
import pkgutil
import re
import subprocess
import sys
import warnings
from types import ModuleType

import pytest
import torch
from torch import nn

import memsave_fx
from memsave_fx import MemsaveError
from memsave_fx.compat import features, modes, private
from memsave_fx.compat.private.missing import features_off
from memsave_fx.options import NAMES, Options
from tests.helpers import assert_same


@pytest.fixture(autouse=True)
def unchecked():
    features._fault.cache_clear()
    yield
    features._fault.cache_clear()
    features_off.clear()


@pytest.fixture
def remove(monkeypatch):
    def remove(path):
        home, _, name = f"torch.{path}".rpartition(".")
        owner = pkgutil.resolve_name(home)
        monkeypatch.delattr(owner, name)
        if owner is torch.ops.aten:  # which would look the operator up again
            find = type(owner).__getattr__
            hidden = lambda self, op: find(self, "gone" if op == name else op)
            monkeypatch.setattr(type(owner), "__getattr__", hidden)

    return remove


def trains_as_eager(wrap):
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 64))
    eager, x = copy.deepcopy(model), torch.randn(256, 64)
    torch.manual_seed(1)
    eager(x).sum().backward()
    train = wrap(lambda: model(x).sum())
    torch.manual_seed(1)
    train()
    assert_same(*([p.grad for p in m.parameters()] for m in (model, eager)))
    return train


def through_backend(loss, **options):
    compiled = torch.compile(loss, backend="memsave", options=options)
    return lambda: compiled().backward()


@pytest.mark.parametrize(
    "surroundings",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        private.FakeTensorMode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        lambda: torch.profiler.profile(profile_memory=True, with_stack=True),
        lambda: torch.profiler.profile(
            profile_memory=True,
            experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True),
        ),
        lambda: torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail),
        lambda: nn.modules.module.register_module_forward_hook(pytest.fail),
    ],
)
def test_all_works_in_this_torch_and_checking_changes_nothing(surroundings):
    def state():
        return modes.settings(), gc.isenabled(), torch._dynamo.config.get_config_copy()

    stream = torch.get_rng_state()
    with surroundings():
        before = state()
        assert features.check(has_limit=True, uses_inductor=True) == set()
        assert state() == before
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("_C._storage_Use_Count", "following kernels"),
        ("_C._autograd._get_creation_meta", "reading autograd's graph"),
        ("_C._set_throw_on_mutable_data_ptr", "planning on fake tensors"),
        ("_C._set_nnpack_enabled", "replaying under the same settings"),
        ("nn.modules.module._global_backward_pre_hooks", "calling modules"),
        ("_dynamo.utils.orig_code_map", "running beside Dynamo and fx"),
    ],
)
def test_a_name_that_results_depend_on_is_an_error(name, title, remove):
    remove(name)
    with pytest.raises(MemsaveError) as error:
        memsave_fx.rewrite(nn.ReLU())
    assert f"{title} is off in torch {torch.__version__}" in str(error.value)
    assert "install an older torch" in str(error.value)


@pytest.mark.parametrize(
    ("name", "changed", "title"),
    [
        ("_storage_Use_Count", lambda _: 2, "autograd's graph"),
        ("_storage_Use_Count", lambda storage, more: 2, "autograd's graph"),
        ("_autograd._get_sequence_nr", lambda: -1, "autograd's graph"),
        ("_get_sdp_priority_order", lambda device: [], "same settings"),
    ],
)
def test_a_name_that_behaves_in_another_way_is_an_error(name, changed, title, monkeypatch):
    monkeypatch.setattr(f"torch._C.{name}", changed)
    with pytest.raises(MemsaveError, match=f"{title} is off"):
        memsave_fx.step(print)


@pytest.mark.parametrize("way", [memsave_fx.step, through_backend])
@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("autograd._enable_profiler_legacy", "measuring kernels"),
        ("_dynamo.variables.user_defined.call_random_fn", "tracing with Dynamo"),
        ("_dynamo.variables.misc.AutogradFunctionContextVariable", "tracing with Dynamo"),
    ],
)
def test_a_limit_is_refused_and_the_rest_trains_as_eager(way, name, title, remove, graphs):
    remove(name)
    for limit in ({"budget": "50%"}, {"memory": "64GiB"}):
        with pytest.raises(MemsaveError, match=f"cannot hold a `budget` or `memory`: {title}"):
            way(lambda: None, **limit)
    with pytest.warns(UserWarning, match=f"{title} is off in torch") as told:
        trains_as_eager(way)
        trains_as_eager(way)
    assert len(told) == 1
    assert not any("bitmask" in graph.code for graph in graphs)


def test_a_string_that_torch_no_longer_uses_is_noticed(monkeypatch):
    source = features._source
    monkeypatch.setattr(features, "_source", lambda m: source(m).replace("compile_wrapper", "new"))
    with pytest.raises(MemsaveError, match="`compile_wrapper` is gone"):
        memsave_fx.step(print, budget="50%")


def test_one_saving_goes_alone_and_a_limit_stays(remove):
    remove("ops.aten._batch_norm_impl_index")
    with pytest.warns(UserWarning, match="`batch_norm` optimisation is off") as told:
        step = memsave_fx.step(print, budget="50%")
    assert told[0].filename == __file__
    assert step.options.enabled == {*NAMES} - {"batch_norm"}


def test_inductor_is_checked_only_when_it_is_asked_for(remove):
    remove("_inductor.list_mode_options")
    Options.parse({})
    with pytest.warns(UserWarning, match="fusing with Inductor is off"):
        options = Options.parse({"compiler": "inductor", "inductor_mode": "default"})
    assert options == Options()


def test_a_renamed_head_in_trl_is_told_of(monkeypatch):
    utils, kernels = ModuleType("utils"), ModuleType("kernels")
    monkeypatch.setitem(sys.modules, "trl.trainer.utils", utils)
    monkeypatch.setitem(sys.modules, "trl.kernels", kernels)
    with warnings.catch_warnings(action="error"):
        assert private.trl_fused_head() is None
    kernels.ChunkedLogProbFunction = object
    with pytest.warns(UserWarning, match="this release of TRL"):
        assert private.trl_fused_head() is None


# Torch's own code still finds each name, as it would after a renaming.
WITHOUT_NAMES = """
import pkgutil, sys, types, torch, torch._dynamo

def hide(module, hidden):
    def get(self, name):
        asker = sys._getframe(1).f_globals.get("__name__", "")
        if name in hidden and asker.startswith(("memsave_fx", "pkgutil")):
            raise AttributeError(name)
        try:
            return kind.__getattribute__(self, name)
        except AttributeError:
            if not hasattr(kind, "__getattr__"):
                raise
            return kind.__getattr__(self, name)

    def refuse(self, name):
        raise AttributeError(name)

    kind = type(module)
    module.__class__ = type("Hiding", (kind,), {"__getattribute__": get, "__getattr__": refuse})

homes = {}
for home, _, name in (path.rpartition(".") for path in sys.argv[1:]):
    homes.setdefault(pkgutil.resolve_name(home), set()).add(name)
for home, names in homes.items():
    if isinstance(home, types.ModuleType) and "config" not in home.__name__:
        hide(home, names)

import memsave_fx
try:
    memsave_fx.step(print)
except memsave_fx.MemsaveError as error:
    print(error)
"""


def test_import_works_without_any_of_the_names():
    names = {name for feature in features.FEATURES for name in features.names_of(feature)}
    names = {n for n in names if "._" in n and not re.search(":|__|_inductor|_schema", n)}
    names = {name for name in names if not isinstance(pkgutil.resolve_name(name), ModuleType)}
    names |= {
        "torch._subclasses.fake_tensor.FakeTensor",
        "torch.nn.modules.batchnorm._NormBase",
        "torch._C._dynamo.eval_frame._FrameAction",
        "torch.utils._python_dispatch.TorchDispatchMode",
    }
    command = [sys.executable, "-c", WITHOUT_NAMES, *names]
    run = subprocess.run(command, capture_output=True, text=True)
    assert "memsave cannot run safely" in run.stdout, run.stderr
