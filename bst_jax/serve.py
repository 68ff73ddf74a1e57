"""This command serves a finished run over HTTP. It ranks, observes events and learns from them.

python -m bst_jax.serve --workdir=RUN --state=DIR [--port=N] [--learn_every=SECONDS]
"""

import os
from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.service.live import StateError

_WORKDIR = flags.DEFINE_string("workdir", None, "A finished run's folder. It is only read.")
_STATE = flags.DEFINE_string("state", None, "The folder for the service's journal and snapshots.")
_HOST = flags.DEFINE_string(
    "host",
    "127.0.0.1",
    "The address to listen on. Any but loopback needs a token in the variable BST_JAX_TOKEN.",
)
_PORT = flags.DEFINE_integer("port", 8000, "The port. 0 picks a free one.", 0, 65_535)
_LEARN_EVERY = flags.DEFINE_float(
    "learn_every",
    None,
    "The seconds of the events' time between two rounds. 0 turns learning off. Default: the run's.",
)
_MAX_EVENTS = flags.DEFINE_integer(
    "max_events",
    None,
    "The oldest events expire beyond this number. Default: twice the run's, 5 million at least.",
)


def main(overrides: cli.Overrides) -> None:
    """Runs the command. It takes no `overrides`, since the run has fixed its config."""
    if not (_WORKDIR.value and _STATE.value):
        raise UserError("Give --workdir=RUN and --state=DIR.")
    if overrides:
        raise UserError(
            f"The service takes no --config.{min(overrides)}: it uses the run's config."
        )
    try:
        from bst_jax.service.guards import TOKEN_VARIABLE
        from bst_jax.service.server import serve
    except ModuleNotFoundError as error:
        raise UserError(
            f'The service needs the extra: pip install ".[serve]". {error.msg}.'
        ) from None
    try:
        serve(
            Path(_WORKDIR.value).expanduser(),
            Path(_STATE.value).expanduser(),
            host=_HOST.value,
            port=_PORT.value,
            token=os.environ.get(TOKEN_VARIABLE),
            learn_every=_LEARN_EVERY.value,
            max_events=_MAX_EVENTS.value,
        )
    except StateError as error:
        raise UserError(str(error)) from None


if __name__ == "__main__":
    cli.run_command(main)
