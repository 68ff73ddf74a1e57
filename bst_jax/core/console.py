"""Log lines and warnings as a command shows them."""

import logging
import warnings

from bst_jax.core.errors import InputWarning


def log_plainly() -> None:
    """Each warning is shown once, however many of a sweep's trials give it."""
    logging.getLogger().setLevel(logging.WARNING)
    # Orbax narrates every save, and logs a traceback for each error that it also raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    handler, shown = logging.StreamHandler(), set()

    def is_news(record: logging.LogRecord) -> bool:
        repeated = record.levelno >= logging.WARNING and record.getMessage() in shown
        shown.add(record.getMessage())
        return not repeated

    handler.addFilter(is_news)
    logger = logging.getLogger("bst_jax")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    usual = warnings.formatwarning
    warnings.formatwarning = lambda message, category, *place: (  # type: ignore[assignment]
        f"Warning: {message}\n" if category is InputWarning else usual(message, category, *place)
    )
