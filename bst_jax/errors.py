"""The error that commands print without a traceback."""


class UserError(ValueError):
    """Bad input. The message names the file or key, the cause and the fix."""
