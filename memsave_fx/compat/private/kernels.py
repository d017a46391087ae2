"""Operators, and the storages that they work on."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from memsave_fx.compat.private.missing import found

native_functional = found(lambda: torch._C._nn)
suggest_memory_format = found(lambda: torch._prims_common.suggest_memory_format)
batch_norm_with_statistics = found(lambda: torch.ops.aten._batch_norm_impl_index)
math_attention = found(lambda: torch.ops.aten._scaled_dot_product_attention_math)
reshape_apart = found(lambda: torch.ops.aten._unsafe_view)
reshape_alias = found(lambda: torch.ops.aten._reshape_alias.default)
to_copy = found(lambda: torch.ops.aten._to_copy.default)
log_softmax_backward = found(lambda: torch.ops.aten._log_softmax_backward_data)
grouped_mm = found(lambda: torch.ops.aten._grouped_mm.default)
cudnn_rnn = found(lambda: torch.ops.aten._cudnn_rnn.default)
efficient_attention = found(lambda: torch.ops.aten._scaled_dot_product_efficient_attention.default)
read_scalar = found(lambda: torch.ops.aten._local_scalar_dense.default)
ADAPTIVE_AVG_POOL_BACKWARD = {
    2: found(lambda: torch.ops.aten._adaptive_avg_pool2d_backward),
    3: found(lambda: torch.ops.aten._adaptive_avg_pool3d_backward),
}
is_zero_tensor = found(lambda: torch.Tensor._is_zerotensor)  # which has no memory behind it
OPERATORS_HOME = "torch._ops."  # how the `__module__` of an operator starts


@cache
def may_write_unseen(op: Any) -> bool:
    """Whether `op` is not aten's, and may change its arguments, perhaps after it has returned."""
    is_custom = type(op) is torch._ops.OpOverload and op.namespace != "aten"
    return is_custom and (op.namespace == "c10d" or op._schema.is_mutable)


def is_overload(op: object) -> bool:
    return type(op) is torch._ops.OpOverload


def is_aten(op: object) -> bool:
    return type(op) is torch._ops.OpOverload and op.namespace == "aten"


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


cpu_attention: Any = found(
    lambda: torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
)


def tensors_on(tensor: Tensor) -> int:
    """How many tensors lie on the storage of `tensor`, in Python or in C++."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def version(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # an inference tensor has none
        return 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


scoped_library = found(lambda: torch.library._scoped_library)


def composite(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the kernel by which torch spells `op` in other ops."""
    return torch._ops.OpOverload.decompose(op, *args, **kwargs)
