"""This module holds what all commands share: their flags, their logging and their exits.

A command defines its absl flags and a `main` function, and passes that to `run_command`.
"""

import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from absl import app, flags

from bst_jax.core.console import log_plainly
from bst_jax.core.errors import UserError
from bst_jax.training import hosts
from bst_jax.training.compilation import speed_up_tracing
from bst_jax.training.memory import explain_out_of_memory
from bst_jax.training.signals import Interrupted

Overrides = dict[str, str]  # the text of each `--config.KEY=VALUE` flag, by its KEY

_DETERMINISTIC = flags.DEFINE_bool(
    "deterministic", False, "On GPUs, give the same scores every time, at some cost in speed."
)


def run_command(main: Callable[..., int | None], takes_arguments: bool = False) -> None:
    """Parses the command line, calls `main`, and exits the process.

    Bad input is reported in one message without a traceback, and exits with status 1. A signal
    exits with 128 plus its number.

    Args:
        main: It gets the config's `Overrides`, and then any positional arguments. It may return
            the exit status.
        takes_arguments: Whether the command accepts positional arguments.
    """
    speed_up_tracing()
    try:
        arguments = flags.FLAGS.read_flags_from_files(sys.argv[1:])  # This expands --flagfile.
    except flags.Error as error:
        sys.exit(f"Error: {error}")
    overrides, absl_arguments = _split_overrides([sys.argv[0], *arguments])

    def call_main(argv: list[str]) -> int | None:
        positional = argv[1:]
        if positional and not takes_arguments:
            raise UserError(f"Unexpected argument {positional[0]!r}. Write flags as --NAME=VALUE.")
        if _DETERMINISTIC.value:
            hosts.make_deterministic()
        with explain_out_of_memory():
            return main(overrides, *positional)

    app.run(lambda argv: _run_and_exit(call_main, argv), absl_arguments, flags_parser=_parse_flags)


def _run_and_exit(command: Callable[[list[str]], int | None], argv: list[str]) -> NoReturn:
    """Calls the command, and turns its errors and any signal into a message and an exit status."""
    # DuckDB replaces a signal handler's exception by a plain KeyboardInterrupt, so the handler
    # also records which signal it was.
    last_signal = signal.SIGINT

    def on_sigterm(number: int, _frame: object) -> None:
        nonlocal last_signal
        last_signal = signal.SIGTERM
        raise Interrupted(number)

    log_plainly()
    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        sys.exit(command(argv))
    except (UserError, OSError) as error:
        _fail(f"Error: {error}", 1)
    except KeyboardInterrupt as interrupt:
        number = interrupt.number if isinstance(interrupt, Interrupted) else last_signal
        _fail("Interrupted. The same command goes on from here.", 128 + number)
    except Exception as error:
        # JAX has no exception of its own for a host that has gone away.
        if "Gloo" in str(error) or "UNAVAILABLE" in str(error):
            _fail(f"Error: lost another host. Start all again to go on. ({error!s:.200})", 1)
        _fail(traceback.format_exc(), 1)


def _fail(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    hosts.exit_at_once(status)


def _parse_flags(argv: list[str]) -> list[str]:
    try:
        return flags.FLAGS(argv)
    except flags.Error as error:
        sys.exit(f"Error: {error}\nSee --help.")


def _split_overrides(argv: list[str]) -> tuple[Overrides, list[str]]:
    """Separates the `--config.KEY` overrides from the other arguments.

    An override has one of the forms of absl's flags: `--config.KEY=VALUE`, `--config.KEY VALUE`,
    `--config.KEY` for True, or `--noconfig.KEY` for False.

    `ml_collections.config_flags` cannot do this. It does not find the config files that ship with
    the package. It also refuses keys that the file lacks, such as an encoder's option, or a run's
    key given to a sweep.
    """
    overrides = {}
    other_arguments = []
    remaining = list(argv)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("--noconfig."):
            overrides[argument.removeprefix("--noconfig.")] = "False"
        elif argument.startswith("--config."):
            key, equals_sign, value = argument.removeprefix("--config.").partition("=")
            if not equals_sign:
                value_follows = remaining and not remaining[0].startswith("--")
                value = remaining.pop(0) if value_follows else "True"
            overrides[key] = value
        else:
            other_arguments.append(argument)
    return overrides, other_arguments
