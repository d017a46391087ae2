"""Every private torch name that the package uses, so that a new release breaks one file."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
    is_fake,
)
from torch.amp.autocast_mode import _enter_autocast as enter_autocast
from torch.amp.autocast_mode import _exit_autocast as exit_autocast
from torch.nn.modules.batchnorm import _NormBase as NormBase
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "NormBase",
    "TorchDispatchMode",
    "enter_autocast",
    "exit_autocast",
    "is_fake",
    "no_dispatch_modes",
    "pytree",
    "suggest_memory_format",
]

_META = torch.device("meta")
NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
"""What a fake tensor raises for an op that cannot run without real values."""

set_grad_enabled = torch._C._set_grad_enabled
dispatch_mode_count = torch._C._len_torch_dispatch_stack
native_functional = torch._C._nn
no_torch_function = torch._C.DisableTorchFunction
batch_norm_with_statistics = torch.ops.aten._batch_norm_impl_index
math_attention = torch.ops.aten._scaled_dot_product_attention_math
reshape_apart = torch.ops.aten._unsafe_view
log_softmax_backward = torch.ops.aten._log_softmax_backward_data
read_scalar = torch.ops.aten._local_scalar_dense.default
ADAPTIVE_AVG_POOL_BACKWARD = {
    2: torch.ops.aten._adaptive_avg_pool2d_backward,
    3: torch.ops.aten._adaptive_avg_pool3d_backward,
}


# Autograd


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is in effect."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def transform_level() -> int | None:
    """Tells apart the `torch.func` transforms that are nested in each other."""
    return torch._C._functorch.maybe_current_level()


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for a batch of tensors, as under `is_grads_batched=True`."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def can_mutate(tensor: Tensor) -> bool:
    """Whether autograd allows an in-place op on `tensor`, which requires a gradient."""
    if tensor._base is None:
        return not tensor.is_leaf
    autograd = torch._C._autograd
    plain_view = autograd._get_creation_meta(tensor) == autograd.CreationMeta.DEFAULT
    return plain_view and not tensor._base.is_leaf


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_autograd_function() -> bool:
    """Whether this is the forward of an `autograd.Function`, or inference mode."""
    return not torch._C._is_fwd_grad_enabled()


def next_sequence_number() -> int:
    """The number that the next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def keeps_graph() -> bool:
    """Whether the backward pass in progress, if any, leaves the graph fit for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_transform_target(target: object) -> bool:
    """Whether Dynamo emits `target` to enter or leave a `torch.func` transform."""
    module = getattr(target, "__module__", None) or ""
    return "functorch" in module or module == "torch.autograd.forward_ad"


# Operators and storages


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_aten(op: object) -> bool:
    return type(op) is torch._ops.OpOverload and op.namespace == "aten"


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def version(tensor: Tensor) -> int:
    return tensor._version


def mark_as_parameter(fake: Any) -> None:
    fake._is_param = True


def fake_empty(
    mode: FakeTensorMode, shape: Any, stride: Any, dtype: Any, device: Any
) -> FakeTensor:
    """`torch.empty_strided` in `mode`, without its Python dispatch."""
    with torch._C._DisableTorchDispatch():
        return FakeTensor(
            mode, torch.empty_strided(shape, stride, dtype=dtype, device=_META), device
        )


def fake_view(base: FakeTensor, offset: int, shape: Any, stride: Any, dtype: Any) -> FakeTensor:
    with torch._C._DisableTorchDispatch():
        meta = torch.empty(0, dtype=dtype, device=_META)
        meta.set_(base.untyped_storage(), offset, shape, stride)
        return FakeTensor(base.fake_mode, meta, base.fake_device)


def cpu_allocations(work: Callable[[], Any]) -> list[int]:
    """The sizes that this thread allocates, and frees, during `work`, whose result stays alive."""
    autograd, profiler = torch.autograd, torch._C._profiler
    flags = False, True, False, False, False  # only memory
    config = autograd.ProfilerConfig(
        autograd.ProfilerState.CPU, *flags, profiler._ExperimentalConfig()
    )
    autograd._enable_profiler_legacy(config)  # unlike Kineto, it belongs to one thread
    try:
        result = work()
    finally:
        threads = autograd._disable_profiler_legacy()
    del result
    return [
        e.cpu_memory_usage() for events in threads for e in events if e.kind() == "memory_alloc"
    ]


def attention_backends() -> tuple[bool, ...]:
    return (
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
    )


def set_attention_backends(enabled: tuple[bool, ...]) -> None:
    cuda = torch.backends.cuda
    setters = cuda.enable_flash_sdp, cuda.enable_mem_efficient_sdp, cuda.enable_math_sdp
    for setter, flag in zip((*setters, cuda.enable_cudnn_sdp), enabled, strict=True):
        setter(flag)


# Modules

HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
SHARED_TABLES = (*MEMBER_TABLES, "_non_persistent_buffers_set")
GLOBAL_STATE: tuple[tuple[dict[str, Any], tuple[str, ...]], ...] = (
    (vars(nn.modules.module), tuple(f"_global{name}" for name in HOOK_TABLES)),
    (vars(nn.utils.parametrize), ("_cache", "_cache_enabled")),
)
"""The globals of torch that change what calling a module does."""


def hook_tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    """The tables of every hook that a call of `module` fires, the global ones included."""
    own = [getattr(module, name) for name in HOOK_TABLES]
    return own + [getattr(nn.modules.module, f"_global{name}") for name in HOOK_TABLES]


def has_own_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOK_TABLES)


def call_with_forward(
    module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Calls `module`, so that its hooks fire and get `module` itself, with another `forward`."""
    own = vars(module).get("forward")

    def put_back() -> None:
        vars(module).pop("forward", None)
        if own is not None:
            vars(module)["forward"] = own

    def once(*args: Any, **kwargs: Any) -> Any:
        put_back()
        return forward(*args, **kwargs)

    vars(module)["forward"] = once
    try:
        return module._call_impl(*args, **kwargs)
    finally:
        put_back()


RANK_CHECK = "_check_input_dim"


def accepts_rank(norm: NormBase, rank: int) -> bool:
    try:
        norm._check_input_dim(torch.empty([1] * rank, device="meta"))
    except ValueError:
        return False
    return True


def uncompiled(model: Any) -> Any:
    """`model` without the wrapper that `torch.compile` put round it."""
    if isinstance(model, nn.Module):
        return model._modules.get("_orig_mod", model)
    return getattr(model, "_torchdynamo_orig_callable", model)


# fx and Dynamo


def is_fx_tracing() -> bool:
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing()


def autowrap(tracer: torch.fx.Tracer, modules: Iterable[Any]) -> None:
    """Makes `tracer` also look in `modules` for the functions that it records whole."""
    tracer._autowrap_search += modules


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_traced_autograd_function(target: object) -> bool:
    return getattr(target, "__name__", None) == "autograd_function_apply"


def ends_in_graph_break(module: torch.fx.GraphModule) -> bool:
    return getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True)


def ends_in_branch(module: torch.fx.GraphModule) -> bool:
    """Whether Dynamo ended this graph at a branch on a tensor's value."""
    reason = getattr(getattr(module, "compile_subgraph_reason", None), "reason", "")
    return "generic_jump" in reason or "Data-dependent branching" in reason


def recompile_limits_hit() -> int:
    reasons = torch._dynamo.utils.counters["unimplemented"]
    return sum(count for why, count in reasons.items() if "recompile limit" in why.lower())


def _cache_entries(code: Any) -> int:
    return len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)) if code else 0


def is_at_recompile_limit(function: Callable[..., Any]) -> bool:
    entries = _cache_entries(getattr(function, "__code__", None))
    return entries >= torch._dynamo.config.recompile_limit


def is_dynamo_checkpoint(target: object) -> bool:
    return getattr(target, "__name__", None) == "tag_activation_checkpoint"


def checkpoint_context(body: torch.fx.GraphModule) -> dict[str, Any]:
    """The `context_fn` argument of a user's checkpoint, which Dynamo moves to its body."""
    context_fn = body.meta.get("_checkpoint_context_fn")
    return {} if context_fn is None else {"context_fn": context_fn}


def called_module(frame: FrameType) -> nn.Module | None:
    """The module that `frame` is calling, if it is a frame of `Module.__call__`."""
    if frame.f_code in (nn.Module._wrapped_call_impl.__code__, nn.Module._call_impl.__code__):
        return frame.f_locals["self"]
    return None


def enters_compiled_code(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name == "compile_wrapper" and code.co_filename.endswith("eval_frame.py")


@contextlib.contextmanager
def compiled_once(function: Callable[..., Any], backend: Callable[..., Any]) -> Iterator[Any]:
    """`torch.compile` for one use, which does not count towards the model's recompile limit."""
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        isolated: dict[str, Any] = {"isolate_recompiles": True}
        yield torch.compile(function, backend=backend, dynamic=False, **isolated)
        return
    from torch._dynamo.convert_frame import input_codes

    def compiled_codes() -> set[Any]:
        codes = (reference() for reference in input_codes.seen)
        return {code for code in codes if _cache_entries(code)}

    known = compiled_codes()
    try:
        yield torch.compile(function, backend=backend, dynamic=False)
    finally:
        for code in compiled_codes() - known:
            torch._C._dynamo.eval_frame.reset_code(code)


# Inductor, which takes seconds to import


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def inductor_modes() -> tuple[str, ...]:
    from torch._inductor import list_mode_options

    return tuple(list_mode_options())


def inductor_decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def inductor(module: torch.fx.GraphModule, layouts: Iterable[Any], mode: str | None) -> Any:
    from torch._inductor import compile, list_mode_options
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options = list_mode_options(mode or "default") | {
        # A CUDA graph writes each run over the last, and one kernel serves many layers.
        "triton.cudagraphs": False,
        # A norm's output reads five tensors, but four are tiny: storing it would cost a pass.
        "realize_reads_threshold": 5,
    }
    fake_mode = FakeTensorMode(shape_env=ShapeEnv())  # without which the cache on disk is skipped
    inputs: list[Any] = [fake_empty(fake_mode, *layout) for layout in layouts]
    with torch.no_grad():
        return compile(copy.deepcopy(module), inputs, options)
