"""What a finished run's folder holds for scoring."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import jax
from ml_collections import ConfigDict

from bst_jax import run_folder
from bst_jax.build.data import build_batcher
from bst_jax.build.imports import refuse_code_inside
from bst_jax.build.model import model_for
from bst_jax.config.overrides import override
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.errors import UserError
from bst_jax.provenance import own_code
from bst_jax.ranking.models import Catalogue, model_ranker
from bst_jax.ranking.top import Ranker
from bst_jax.scoring import Scorer
from bst_jax.serving.coder import Coder
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.tables import large_tables, split_arrays

_READING_KEYS = (
    *("data.encoding", "data.quotes", "data.sheets", "data.column_names"),
    *("data.time_format", "data.time_zones", "data.max_bad_fraction"),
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
        return model_ranker(self.scorer, batcher, Catalogue.of(batcher, batcher.store["item_rows"]))

    def reread_config(self) -> None:
        """Applies changes to the keys that say how inputs are read, such as `data.encoding`."""
        self.coder.data = DataSettings.of(self.config.data)


def open_run(workdir: Path, overrides: Mapping[str, str] = {}) -> SavedRun:
    """`overrides` may say how the inputs are read."""
    config = run_folder.finished_config(workdir)
    for key, value in overrides.items():
        if key not in _READING_KEYS:
            raise UserError(f"The run has fixed {key}. You can set {', '.join(_READING_KEYS)}.")
        override(config, key, value)
    refuse_code_inside(workdir, own_code(config))
    batcher = build_batcher(config, run_folder.kept_store(workdir))
    model = model_for(config.model, batcher)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batcher.sample())
    split = split_arrays(shapes, large_tables(model.tables, config.train.large_table_rows))
    params = checkpoints.load_on_one_device(workdir / "weights", shapes, split)
    coder = Coder(batcher, DataSettings.of(config.data))
    return SavedRun(workdir, config, coder, Scorer(model, params))
