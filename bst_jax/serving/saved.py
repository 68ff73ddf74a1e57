"""What a finished run's folder holds for scoring."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import jax
from ml_collections import ConfigDict

from bst_jax.config.overrides import override
from bst_jax.core.errors import InputWarning, UserError
from bst_jax.core.imports import refuse_code_inside
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.store.pasts import pasts_of
from bst_jax.evaluation.top import Ranker
from bst_jax.families import family_of
from bst_jax.runs.provenance import changed_code, own_code
from bst_jax.runs.stored import StoredRun
from bst_jax.scoring.scorer import Catalogue, Scorer, VectorSpace
from bst_jax.serving.candidate_features import per_candidate_features
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_history import coded_log
from bst_jax.serving.input_warnings import InputWarnings
from bst_jax.serving.later_clicks import with_later_clicks
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.tables import large_tables, split_arrays

# These say how the inputs are read, and leave the model as it is.
_WORD_LISTS = ("data.missing_values", "data.literal_values")
_READING_KEYS = (
    *("data.encoding", "data.quotes", "data.sheets", "data.time_format", "data.time_zones"),
    *("data.column_names", "data.users_column_names", "data.items_column_names", *_WORD_LISTS),
    *("data.max_bad_fraction", "data.columns.*", "data.label.*"),
    *("data.features.list_separator", "data.features.text_encoder"),
)


@dataclass(frozen=True)
class SavedRun:
    workdir: Path
    config: ConfigDict
    coder: Coder
    scorer: Scorer
    # Each is worked out once, when it is first needed.
    excludes_seen: Callable[[], bool]
    ranker: Callable[[], Ranker]  # of every item of the log
    vector_space: Callable[[], VectorSpace]

    def for_request(self, warnings: InputWarnings | None = None) -> Self:
        """It reads inputs as the config says now: a caller may have changed `data.encoding`."""
        data = replace(DataSettings.of(self.config.data), spelling=self.coder.store.schema.spelling)
        return replace(self, coder=self.coder.for_request(data, warnings))

    def observing(self, events: Any, name: str, are_clicks: bool = False) -> Self:
        """A copy whose histories and counts hold these events too."""
        coder = self.for_request().coder
        fields = coder.batcher.histories.of_events("It has nothing to keep current.").fields
        with coded_log(coder, events, None, name, is_observed=True, are_clicks=are_clicks) as log:
            known = coder.known
            if log:
                known, others = with_later_clicks(coder, log)
                known = known.with_events(others, fields) if len(others["user"]) else known
        pasts_of(known.store)  # They are ordered now, so that no request has to wait for it.
        return replace(self, coder=self.coder.knowing(known))


def open_run(workdir: Path, overrides: Mapping[str, str] = {}) -> SavedRun:
    """`overrides` may say how the inputs are read."""
    stored = StoredRun.finished(workdir)
    config = stored.config
    if fixed := next(filter(_is_fixed, overrides), None):
        raise UserError(f"The run has fixed {fixed}. You can set {', '.join(_READING_KEYS)}.")
    refuse_code_inside(workdir, own_code(config, training=False))
    family = family_of(config)
    model = family.model(batcher := family.batcher(stored.store))
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batcher.sample())
    split = split_arrays(shapes, large_tables(model.tables, config.train.large_table_rows))
    params = checkpoints.load_on_one_device(workdir / "weights", shapes, split)
    for key, value in overrides.items():
        earlier = config[key] if key in _WORD_LISTS else ()
        override(config, key, value)
        if earlier:
            override(config, key, (*earlier, *config[key]))
    if changed := changed_code(stored, config, training=False):
        warnings.warn(
            f"The code has changed since {workdir} was trained, and its scores may have too: "
            f"{', '.join(changed)}. Restore it, or train again in a new folder.",
            InputWarning,
            stacklevel=3,
        )
    stage = family.second_stage(checkpoints.second_stage_in(workdir / "weights"))
    scorer, batcher = stage.served(family.scorer(model, params), batcher)
    catalogue = partial(Catalogue.of, batcher, stored.store.item_rows)
    seen = cache(lambda: excludes_seen(batcher))
    ranker = cache(lambda: scorer.ranker(batcher, catalogue()))
    vectors = cache(lambda: scorer.vector_space(batcher, catalogue()))
    # A model that ranks the catalogue reads no context.
    per_candidate = per_candidate_features(stored.store) if family.predicts_labels else []
    coder = Coder(batcher, batcher.data, per_candidate)
    return SavedRun(workdir, config, coder, scorer, seen, ranker, vectors).for_request()


@contextmanager
def only_usable_advice() -> Iterator[None]:
    """The readers' errors also offer keys that only training takes. Those offers are left out."""

    def usable(offer: re.Match) -> str:
        return "" if _is_fixed(offer["key"]) else offer[0]

    try:
        yield
    except UserError as error:
        offers = r",? or [a-z ]+ (?P<key>data(\.\w+)+)[a-z ]*(?=\.$)"
        raise UserError(re.sub(offers, usable, str(error))) from None


def _is_fixed(key: str) -> bool:
    return not any(fnmatch(key, pattern) for pattern in _READING_KEYS)
