"""What a finished run's folder holds for scoring."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

import jax
from ml_collections import ConfigDict

from bst_jax.config.overrides import override
from bst_jax.core.errors import InputWarning, UserError
from bst_jax.core.imports import refuse_code_inside
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.top import Ranker
from bst_jax.families import family_of
from bst_jax.families.scorer import Catalogue, Scorer
from bst_jax.runs.provenance import changed_code, own_code
from bst_jax.runs.stored import StoredRun
from bst_jax.serving.coder import Coder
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

    @cached_property
    def excludes_seen(self) -> bool:
        return excludes_seen(self.coder.batcher)

    @cached_property
    def ranker(self) -> Ranker:
        """Of every item of the log. It keeps their vectors for the next request."""
        batcher = self.coder.batcher
        return self.scorer.ranker(batcher, Catalogue.of(batcher, batcher.store["item_rows"]))

    def reread_config(self) -> None:
        """Applies changes to the keys that say how inputs are read, such as `data.encoding`."""
        self.coder.data = _reading_settings(self.config, self.coder.store)


def open_run(workdir: Path, overrides: Mapping[str, str] = {}) -> SavedRun:
    """`overrides` may say how the inputs are read."""
    stored = StoredRun.finished(workdir)
    config = stored.config
    if fixed := next(filter(_is_fixed, overrides), None):
        raise UserError(f"The run has fixed {fixed}. You can set {', '.join(_READING_KEYS)}.")
    refuse_code_inside(workdir, own_code(config))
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
    coder = Coder(batcher, _reading_settings(config, stored.store))
    return SavedRun(workdir, config, coder, family.scorer(model, params))


def _reading_settings(config: ConfigDict, store: EventStore) -> DataSettings:
    return replace(DataSettings.of(config.data), spelling=store.schema.spelling)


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
