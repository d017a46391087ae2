"""The errors that memsave_fx raises."""


class MemsaveError(RuntimeError):
    """The base of every error that memsave_fx raises."""


class CaptureError(MemsaveError):
    """Symbolic tracing cannot turn the model into a graph that does what the model does."""


class BudgetError(MemsaveError):
    """No plan fits the budget. `minimum` is the smallest budget, in bytes, that one does fit."""

    def __init__(self, message: str, minimum: int) -> None:
        super().__init__(message)
        self.minimum = minimum

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.minimum)


class OptionError(MemsaveError, ValueError):
    """An option or an argument is unknown, or has a value that makes no sense."""
