"""Other libraries. None is imported unless the user has imported it."""

from __future__ import annotations

import sys
import warnings
from types import ModuleType


def trl_fused_head() -> tuple[ModuleType, str] | None:
    """Where TRL's trainers look up the autograd function of their fused head and loss."""
    home = sys.modules.get("trl.trainer.utils")
    name = "_ChunkedLogProbFunction"
    if home and hasattr(home, name):
        return home, name
    kernels = sys.modules.get("trl.kernels")
    if home and hasattr(kernels, "ChunkedLogProbFunction"):  # older releases have no such head
        warnings.warn(
            "memsave cannot shrink the blocks of the fused head in this release of TRL, so a step "
            "may take more memory. Upgrade memsave_fx, or install an older TRL.",
            stacklevel=1,
        )
    return None


# Methods of Transformers' `Trainer`.
TRAINING_LOOP = "_inner_training_loop"
LOAD_WEIGHTS = ("_load_from_checkpoint", "_load_best_model")
LOAD_STATE = "_load_optimizer_and_scheduler"
SAVE = "_save_checkpoint"
# With the loop, all that runs from the start of backward until the gradients are cleared.
ROUND_THE_UPDATE = ("training_step", "_run_epoch", "_clip_grad_norm", "_get_grad_norm")


def missing_from_trainer(trainer: object) -> str | None:
    """One of the methods that are stood in for."""
    names = TRAINING_LOOP, *LOAD_WEIGHTS, LOAD_STATE, SAVE
    return next((name for name in names if not hasattr(type(trainer), name)), None)
