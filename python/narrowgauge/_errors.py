"""The exceptions of the package. The bindings raise them by name."""


class Error(Exception):
    """The base of all that narrowgauge raises."""


class InvalidArgument(Error, ValueError):
    """An argument breaks a rule, or asks for something that no kernel does."""


class CheckpointError(Error):
    """A checkpoint is missing, damaged or of an unknown kind."""


class DeviceError(Error):
    """A device, its driver or its compiler is missing or has failed, or its memory is exhausted."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
