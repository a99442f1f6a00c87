"""The errors that fastenc raises."""


class InputError(ValueError, RuntimeError):
    """A bad argument. It is a RuntimeError too, since callers of the original modules catch that."""


class BackendError(RuntimeError):
    """`backend="triton"` was asked for a call that no kernel covers."""
