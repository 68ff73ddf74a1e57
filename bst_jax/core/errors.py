"""The error that commands print without a traceback, and the warning about a request."""


class UserError(ValueError):
    """Bad input. The message names the file or key, the cause and the fix."""


class InputWarning(UserWarning):
    """A request was scored, but much of it is unknown, or a part of it was not used."""
