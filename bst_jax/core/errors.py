"""This module defines the error and the warning that speak to the user about their input."""


class UserError(ValueError):
    """A `UserError` reports bad input. The commands print it without a traceback.

    Its message names the file or the key, the cause and the fix.
    """


class InputWarning(UserWarning):
    """An `InputWarning` says that a request was scored, but was partly unknown or unused."""
