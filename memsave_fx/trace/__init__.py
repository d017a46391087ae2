"""Watching a training step on fake tensors, which have shapes but no memory."""
