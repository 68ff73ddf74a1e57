"""Finds the *original log*, which is the files that the served run was trained on."""

from collections.abc import Mapping
from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.layouts import find_files
from bst_jax.data.reading.sources import Source
from bst_jax.serving.saved import SavedRun

# This is the config key that names each of a log's files.
PATH_KEYS = {
    "events": "data.path",
    "behaviour": "data.behaviour_path",
    "clicks": "data.clicks_path",
}


def original_log(run: SavedRun, paths: Mapping[str, str] = {}) -> dict[str, Source]:
    """Returns the original log's files. `paths` may replace the run's values of `PATH_KEYS`."""
    data = run.coder.data
    if data.layout != "log":
        raise UserError(
            f"The run's log has the layout {data.layout!r}, and only a log of your own can be "
            "joined with the journal. Write the journal alone, and update the run with it."
        )
    if other_keys := paths.keys() - PATH_KEYS.values():
        raise UserError(
            f"The run has fixed {min(other_keys)}. You can set {', '.join(PATH_KEYS.values())}."
        )
    if run.config.train.init_from and PATH_KEYS["events"] not in paths:
        raise UserError(
            "The run is an update, so its own log may hold only the newest events. Name the whole "
            f"log, with --config.{PATH_KEYS['events']} and any other of its paths."
        )
    stated: dict = {key.removeprefix("data."): path for key, path in paths.items()}
    sources = find_files(replace(data, **stated)).sources
    return {file: source for file, source in sources.items() if file in PATH_KEYS}
