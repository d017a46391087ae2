"""Which features work in this torch, whose private names may go or change in any release.

A feature needs every name of torch's that its `files` spell out, such as `torch._C._nn`. So the
table lists only what is reached in another way: through an object, an import or a string.
A trial that runs kernels has a thread of its own, out of reach of the user's modes and profiler.
"""

from __future__ import annotations

import inspect
import pkgutil
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import takewhile
from types import FrameType, ModuleType
from typing import Literal, NamedTuple

import torch
from torch import nn

from memsave_fx.compat import as_eager, autograd, branches, breaks, frames, modes, private
from memsave_fx.compat.private.missing import FIX, MEASURING, TRACING, features_off
from memsave_fx.errors import MemsaveError


class Feature(NamedTuple):
    title: str
    needed_by: Literal["all", "limits", "savings"]
    files: tuple[ModuleType, ...] = ()
    names: str = ""  # below `torch`. For `module:word`, the module's source must have that word.
    works: Callable[[], object] = lambda: True
    stops: str = ""  # the rule, pass or compiler that cannot run without it, or "all"


def _autograd_works() -> bool:
    """It runs no backward pass, which on a GPU starts threads that a later fork would break."""
    number = private.next_sequence_number()
    result = torch.ones(2, device="cpu", requires_grad=True).exp()
    ((name, _, _),) = private.saved_by(node := result.grad_fn)
    was_unchanged = private.is_unchanged(node, name)
    holders = private.tensors_on(result.mul_(2))
    return (
        was_unchanged
        and not private.is_unchanged(node, name)
        and private.sequence_number(node) == number
        and private.tensors_on(result[:1]) == holders + 1
        and private.backward_pass_id() < 0
    )


def _fakes_work() -> bool:
    """It does not enter the mode. Torch 2.11 would keep a pointer into the thread that did."""
    mode = private.new_fake_mode()
    fake = private.fake_empty(mode, (2, 3), (1, 2), torch.float32, torch.device("cpu"))
    private.mark_as_parameter(fake)
    return isinstance(fake, nn.Parameter) and fake.is_cpu and fake.stride() == (1, 2)


def _modules_work() -> bool:
    module = nn.Identity()
    private.divert_calls(module, lambda _: True)
    has_tables = vars(module).keys() >= {*private.HOOK_TABLES, *private.SHARED_TABLES}
    has_globals = all(home.keys() >= {*names} for home, names in private.GLOBAL_STATE)
    return has_tables and has_globals and module(False)


def _frames_can_be_skipped() -> bool:
    private.leave_uncompiled((lambda: None).__code__)
    return frames.skip(with_callees=False) is not None


def _rules_apply() -> bool:
    with as_eager.tracing({}, {}):
        return True


@modes.no_garbage_collection()
def _profiler_works() -> bool:
    allocate = partial(torch.empty, 64, dtype=torch.uint8, device="cpu")
    return private.is_profiling() or private.allocations(allocate, on_gpu=False) == [64]


FEATURES = (
    Feature(
        "following kernels",
        "all",
        (private.dispatch, private.kernels),
        """Tensor._base Tensor._version UntypedStorage._cdata ops.aten.add.Tensor._schema
        utils._python_dispatch.TorchDispatchMode._should_skip_dynamo
        utils._pytree.keystr utils._pytree.tree_flatten utils._pytree.tree_unflatten
        utils._pytree.tree_leaves utils._pytree.tree_leaves_with_path utils._pytree.tree_map
        utils._pytree.tree_map_only""",
    ),
    Feature(
        "reading autograd's graph",
        "all",
        (private.autograd,),
        """Tensor._backward_hooks Tensor._post_accumulate_grad_hooks autograd.function:_forward_cls
        autograd.graph:t_outputs""",
        partial(modes.apart, _autograd_works),
    ),
    Feature(
        "planning on fake tensors",
        "all",
        (private.fakes,),
        works=partial(modes.apart, _fakes_work),
    ),
    Feature(
        "replaying under the same settings",
        "all",
        (private.settings,),
        " ".join(f"_C.{name}" for pair in private.SWITCH_NAMES for name in pair),
        modes.settings,
    ),
    Feature(
        "calling modules",
        "all",
        (private.modules,),
        """nn.Module._apply nn.Module._load_from_state_dict
        nn.modules.batchnorm._NormBase._check_input_dim nn.parallel.distributed:_join_config
        nn.parallel.distributed:_use_python_reducer nn.parallel.distributed:_delay_all_reduce_params
        optim.optimizer:_optimizer_step_pre_hooks optim.optimizer._global_optimizer_pre_hooks
        optim.optimizer:_optimizer_load_state_dict_pre_hooks
        optim.optimizer:_optimizer_load_state_dict_post_hooks
        optim.optimizer:_optimizer_step_post_hooks optim.optimizer._global_optimizer_post_hooks""",
        _modules_work,
    ),
    Feature(
        "running beside Dynamo and fx",
        "all",
        (private.dynamo, frames),
        """_dynamo.convert_frame.compile_lock _dynamo.convert_frame.input_codes
        _dynamo.config.allow_rnn _dynamo.config.optimize_ddp _dynamo.exc.FailOnRecompileLimitHit
        _dynamo.eval_frame:_orig_mod _dynamo.eval_frame:_torchdynamo_orig_callable
        _dynamo.eval_frame:_torchdynamo_disable _dynamo.convert_frame:_torchdynamo_orig_backend
        _dynamo.eval_frame:_torchdynamo_wrapper_id fx._symbolic_trace:_autowrap_search""",
        _frames_can_be_skipped,
    ),
    Feature(
        TRACING,
        "limits",
        (as_eager, autograd, branches, breaks),
        """_subclasses.fake_tensor.unset_fake_temporarily _guards.TracingContext.get_traced_code
        _dynamo.eval_frame:compile_wrapper _dynamo.output_graph:compile_subgraph_reason
        _dynamo.output_graph.OutputGraph._get_stack_values_to_restore
        _dynamo.output_graph:example_value _higher_order_ops.wrap:tag_activation_checkpoint
        _dynamo.variables.higher_order_ops:_checkpoint_context_fn
        _dynamo.variables.higher_order_ops:autograd_function_apply""",
        _rules_apply,
    ),
    Feature(
        MEASURING,
        "limits",
        (private.profiler,),
        """ops.aten._log_softmax_backward_data ops.aten._grouped_mm ops.aten._cudnn_rnn
        ops.aten._scaled_dot_product_efficient_attention""",
        partial(modes.apart, _profiler_works),
        stops="all",
    ),
    *(
        Feature(f"the `{rule}` optimisation", "savings", names=names, stops=rule)
        for rule, names in {
            "batch_norm": "ops.aten._batch_norm_impl_index",
            "dropout": "ops.aten._scaled_dot_product_attention_math",
            "pool": "ops.aten._adaptive_avg_pool2d_backward ops.aten._adaptive_avg_pool3d_backward",
            "tile": "ops.aten._reshape_alias ops.aten._to_copy",
        }.items()
    ),
    Feature(
        "fusing with Inductor",
        "savings",
        names="""_inductor.compile _inductor.list_mode_options _inductor.exc.InvalidCxxCompiler
        _inductor.cpp_builder.get_cpp_compiler _inductor.decomposition.select_decomp_table
        _inductor.config.realize_reads_threshold _inductor.config.triton.cudagraphs""",
        stops="inductor",
    ),
)
_LISTED = {f"torch.{name}" for feature in FEATURES for name in feature.names.split()}
_NOT_NEEDED = {"torch._dynamo.is_compiling", "torch._utils.is_compiling"}
if not torch.version.cuda:
    _NOT_NEEDED |= {"torch._C._cuda_getDevice", "torch._C._cuda_getCurrentRawStream"}


@torch.compiler.disable
def check(has_limit: bool, uses_inductor: bool = False) -> set[str]:
    """Returns the `stops` of each feature that is off in this torch, and warns of it once.

    Raises:
        MemsaveError: if results could be wrong without such a feature, or the limit needs it.
    """
    stopped = set()
    for feature in FEATURES:
        if (feature.stops == "inductor" and not uses_inductor) or not (fault := _fault(feature)):
            continue
        news = f"{feature.title} is off in torch {torch.__version__}, as {fault}. {FIX}"
        if feature.needed_by == "all":
            raise MemsaveError(f"memsave cannot run safely: {news}")
        if feature.needed_by == "limits" and has_limit:
            raise MemsaveError(f"memsave cannot hold a `budget` or `memory`: {news}")
        if feature.title not in features_off:
            features_off.add(feature.title)
            warnings.warn(f"memsave saves less, or nothing: {news}", stacklevel=_depth_of_user())
        stopped.add(feature.stops)
    return stopped


def _depth_of_user() -> int:
    """As a `stacklevel` for the caller."""
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return 1 + sum(1 for _ in takewhile(_is_machinery, callers))


def _is_machinery(frame: FrameType) -> bool:
    return frames.package_of(frame.f_globals) in ("memsave_fx", "torch")


def names_of(feature: Feature) -> Iterator[str]:
    """A name that the table lists counts only for the feature that lists it."""
    yield from (f"torch.{name}" for name in feature.names.split())
    for file in feature.files:
        for first, rest in sorted({*re.findall(r"(?<![\w.])(\w+)((?:\.\w+)+)", _source(file))}):
            root = vars(file).get(first)
            if isinstance(root, ModuleType) and root.__name__.split(".")[0] == "torch":
                name = root.__name__ + rest.removesuffix(".default")
                if name not in _LISTED and name not in _NOT_NEEDED:
                    yield name


def _source(module: ModuleType) -> str:
    try:
        return inspect.getsource(module)
    except OSError:  # as in a frozen application
        return ""


@cache
def _fault(feature: Feature) -> str | None:
    """What is wrong with it, in words."""
    for name in names_of(feature):
        path, _, word = name.partition(":")
        try:
            owner = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return f"`{path}` is gone"
        if word and (source := _source(owner)) and not re.search(rf"{word}\b", source):
            return f"`{word}` is gone from `{path}`"
    try:
        return None if feature.works() else "torch does not behave as it did"
    except Exception as error:
        return f"a trial of it raised {error!r}"
