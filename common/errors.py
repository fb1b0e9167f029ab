"""The errors that a user can cause, and mend."""


class LabError(ValueError):
    """Bad input. The message names the cause and the way on; commands print it without a traceback."""


class ContextError(LabError):
    """More tokens than the model's context, or the cache, can hold."""
