"""Opens a finished run's folder as a `SavedRun`, which holds everything that scoring needs.

`TrainedModel`, the commands and the exports all start from `open_run`.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, Self

import jax
from ml_collections import ConfigDict

from bst_jax.config.overrides import override
from bst_jax.core.errors import InputWarning, UserError
from bst_jax.core.imports import refuse_code_inside
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.store.known_order import in_known_order
from bst_jax.evaluation.top import Ranker
from bst_jax.families import family_of
from bst_jax.runs.provenance import changed_code, custom_code_references
from bst_jax.runs.stored import StoredRun
from bst_jax.scoring.scorer import Catalogue, Scorer, VectorSpace
from bst_jax.serving.candidate_features import per_candidate_features
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_history import coded_log
from bst_jax.serving.input_warnings import InputWarnings
from bst_jax.serving.later_clicks import apply_later_clicks
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.tables import large_tables, split_arrays

# An override of these keys adds to the run's values, and does not replace them.
_ADDITIVE_KEYS = ("data.missing_values", "data.literal_values")
# Only these keys can be overridden. They say how inputs are read, and leave the model as it is.
_READING_KEYS = (
    "data.encoding",
    "data.quotes",
    "data.sheets",
    "data.time_format",
    "data.time_zones",
    "data.column_names",
    "data.users_column_names",
    "data.items_column_names",
    *_ADDITIVE_KEYS,
    "data.max_bad_fraction",
    "data.columns.*",
    "data.label.*",
    "data.features.list_separator",
    "data.features.text_encoder",
)
# It matches the end of a message such as "Mend the rows, or set data.end to a later time."
_ADVICE_ON_A_KEY = r",? or [a-z ]+ (?P<key>data(\.\w+)+)[a-z ]*(?=\.$)"


@dataclass(frozen=True)
class SavedRun:
    """A `SavedRun` is a finished run in memory. Its methods return copies, and never change it.

    The last three attributes are functions, which compute their value when it is first needed. All
    copies share that value.

    Attributes:
        workdir: The run's folder, which is not read again.
        config: The run's config.
        coder: It turns text into the run's codes, and holds the known events.
        scorer: It holds the weights, and turns a batch of codes into logits.
        excludes_seen: Whether `recommend` leaves out a user's earlier items by default.
        ranker: The ranker of all the items of the run's log.
        vector_space: The vectors of users and of those items, if the model has such vectors.
    """

    workdir: Path
    config: ConfigDict
    coder: Coder
    scorer: Scorer
    excludes_seen: Callable[[], bool]
    ranker: Callable[[], Ranker]
    vector_space: Callable[[], VectorSpace]

    def for_request(self, warnings: InputWarnings | None = None) -> Self:
        """Returns a copy for one call, which collects that call's warnings.

        The config is read anew, since a caller may have changed a key such as `data.encoding`.
        """
        data = replace(DataSettings.of(self.config.data), spelling=self.coder.store.schema.spelling)
        return replace(self, coder=self.coder.for_request(data, warnings))

    def with_observed_events(self, events: Any, name: str, are_clicks: bool = False) -> Self:
        """Returns a copy whose histories and items' counts also include a table of newer events.

        Args:
            events: The table.
            name: What messages call it.
            are_clicks: Whether it is a table of clicks, like the run's `data.clicks_path`.
        """
        coder = self.for_request().coder
        histories = coder.batcher.histories.require_events("It has nothing to keep current.")
        known = coder.known
        with coded_log(coder, events, None, name, is_observed=True, are_clicks=are_clicks) as log:
            if log is not None:
                known, other_events = apply_later_clicks(coder, log)
                if other_events.event_count:
                    known = known.with_events(other_events, histories.fields)
        # This fills a cache, so that the next request need not wait for it.
        in_known_order(known.store)
        return replace(self, coder=self.coder.with_known_log(known))


def open_run(workdir: Path, overrides: Mapping[str, str] = {}) -> SavedRun:
    """Loads a finished run. `overrides` are config keys that say how its inputs are read."""
    stored = StoredRun.finished(workdir)
    config = stored.config
    for key in overrides:
        if not _is_reading_key(key):
            raise UserError(f"The run has fixed {key}. You can set {', '.join(_READING_KEYS)}.")
    refuse_code_inside(workdir, custom_code_references(config, training=False))

    family = family_of(config)
    batcher = family.batcher(stored.store)
    model = family.model(batcher)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batcher.sample())
    split = split_arrays(shapes, large_tables(model.tables, config.train.large_table_rows))
    params = checkpoints.load_on_one_device(workdir / "weights", shapes, split)

    # The batcher was built before this, so it keeps the settings that the run's log was read with.
    _apply_overrides(config, overrides)
    _warn_of_changed_code(stored, config)

    second_stage = family.second_stage(checkpoints.load_second_stage(workdir / "weights"))
    scorer, batcher = second_stage.for_serving(family.scorer(model, params), batcher)
    # A next-item model predicts items and not labels, and it reads no context features.
    per_candidate = per_candidate_features(stored.store) if family.predicts_labels else []

    def catalogue() -> Catalogue:
        return Catalogue.from_store(batcher, stored.store.item_rows)

    run = SavedRun(
        workdir=workdir,
        config=config,
        coder=Coder(batcher, batcher.data, per_candidate),
        scorer=scorer,
        excludes_seen=cache(lambda: excludes_seen(batcher)),
        ranker=cache(lambda: scorer.ranker(batcher, catalogue())),
        vector_space=cache(lambda: scorer.vector_space(batcher, catalogue())),
    )
    return run.for_request()


def _is_reading_key(key: str) -> bool:
    return any(fnmatch(key, pattern) for pattern in _READING_KEYS)


def _apply_overrides(config: ConfigDict, overrides: Mapping[str, str]) -> None:
    for key, value in overrides.items():
        trained_values = config[key] if key in _ADDITIVE_KEYS else ()
        override(config, key, value)
        if trained_values:
            override(config, key, (*trained_values, *config[key]))


def _warn_of_changed_code(stored: StoredRun, config: ConfigDict) -> None:
    changed = changed_code(stored, config, training=False)
    if changed:
        warnings.warn(
            f"The code has changed since {stored.folder} was trained, and its scores may have too: "
            f"{', '.join(changed)}. Restore it, or train again in a new folder.",
            InputWarning,
            stacklevel=4,  # the caller of `load_run`
        )


@contextmanager
def only_usable_advice() -> Iterator[None]:
    """Removes from a `UserError` the advice to set a config key that a finished run has fixed.

    The commands share their readers with training, whose errors may suggest any `data` key.
    """

    def keep_if_usable(advice: re.Match) -> str:
        return advice[0] if _is_reading_key(advice["key"]) else ""

    try:
        yield
    except UserError as error:
        raise UserError(re.sub(_ADVICE_ON_A_KEY, keep_if_usable, str(error))) from None
