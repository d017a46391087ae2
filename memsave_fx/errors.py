"""The errors that memsave_fx raises."""


class MemsaveError(RuntimeError):
    """The base of every error that memsave_fx raises."""


class CaptureError(MemsaveError):
    """Symbolic tracing cannot turn the model into a graph that does what the model does."""


class OptionError(MemsaveError, ValueError):
    """An option or an argument is unknown, or has a value that makes no sense."""
