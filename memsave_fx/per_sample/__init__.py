"""The gradient of each sample's loss, and statistics of those gradients."""

from memsave_fx.per_sample.api import per_sample_grads, per_sample_stats

__all__ = ["per_sample_grads", "per_sample_stats"]
