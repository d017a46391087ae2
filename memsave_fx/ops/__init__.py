"""Stand-ins for torch functions that keep less for the backward pass.

Each takes the arguments of its namesake in `torch.nn.functional` or `torch.fft`, and gives the same
output and gradients, bit for bit. Each is right for any input: where it has nothing to save, or
cannot promise the same bits, it calls its namesake.
"""

from memsave_fx.ops.conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from memsave_fx.ops.dropout import dropout_bitmask
from memsave_fx.ops.frozen_batch_norm import batch_norm
from memsave_fx.ops.frozen_linear import linear
from memsave_fx.ops.masked import (
    clamp_bitmask,
    hardtanh_bitmask,
    leaky_relu_bitmask,
    relu6_bitmask,
    relu_bitmask,
)
from memsave_fx.ops.max_pool import max_pool1d, max_pool2d, max_pool3d
from memsave_fx.ops.shape_only import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    pad,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "clamp_bitmask",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "dropout_bitmask",
    "hardtanh_bitmask",
    "leaky_relu_bitmask",
    "linear",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pad",
    "relu6_bitmask",
    "relu_bitmask",
    "rfft",
    "rfft2",
    "rfftn",
]

# Graphs print, and pickles store, these public names and not the files behind them.
for _name in __all__:
    globals()[_name].__module__ = __name__
    globals()[_name].__name__ = globals()[_name].__qualname__ = _name
