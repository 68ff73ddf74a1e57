"""This module sets up how the commands print their log lines and warnings."""

import logging
import warnings
from typing import Any

from bst_jax.core.errors import InputWarning


def log_plainly() -> None:
    """Prints this package's log lines without a prefix, and hides other libraries' chatter.

    Each warning is shown once, however many of a sweep's trials give it.
    """
    logging.getLogger().setLevel(logging.WARNING)
    # Orbax narrates every save, and logs a traceback for each error that it also raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)

    handler = logging.StreamHandler()
    handler.addFilter(_DropRepeatedWarnings())
    logger = logging.getLogger("bst_jax")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    _shorten_input_warnings()


class _DropRepeatedWarnings(logging.Filter):
    """This filter drops a warning or an error whose text has been logged before."""

    def __init__(self) -> None:
        super().__init__()
        self._logged_messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeat = message in self._logged_messages
        self._logged_messages.add(message)
        return record.levelno < logging.WARNING or not is_repeat


def _shorten_input_warnings() -> None:
    """Prints an `InputWarning` without Python's file and line, as it is about the user's data."""
    default_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *location: Any) -> str:
        if category is InputWarning:
            return f"Warning: {message}\n"
        return default_format(message, category, *location)

    warnings.formatwarning = format_warning  # type: ignore[assignment]
