"""The errors that TileOPs adds to Python's own."""


class BackendUnavailableError(RuntimeError):
    """A plugin, a toolchain or a device is missing."""


class UnsupportedError(NotImplementedError):
    """The call is valid, but no kernel of the backend takes it."""


class CommandError(Exception):
    """A command's refusal, which is printed without a traceback."""


class MissingProgramError(BackendUnavailableError):
    """No bundle has a program, and it cannot be compiled. A `Loader` raises it with the program's
    name, the architecture and the reason, and the core adds the command that builds it."""
