"""What a finished run's folder holds for scoring."""

from dataclasses import dataclass
from pathlib import Path

import jax
from ml_collections import ConfigDict

from bst_jax import run_folder
from bst_jax.build.data import build_batcher
from bst_jax.build.imports import refuse_code_inside
from bst_jax.build.model import model_for
from bst_jax.provenance import own_code
from bst_jax.serving.coder import Coder
from bst_jax.serving.scoring import Scorer
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.tables import large_tables, split_arrays


@dataclass(frozen=True)
class SavedRun:
    config: ConfigDict
    coder: Coder
    scorer: Scorer

    def reread_config(self) -> None:
        """Applies changes to the keys that say how inputs are read, such as `data.encoding`."""
        self.coder.data = DataSettings.of(self.config.data)


def open_run(workdir: Path) -> SavedRun:
    config = run_folder.finished_config(workdir)
    refuse_code_inside(workdir, own_code(config))
    batcher = build_batcher(config, run_folder.kept_store(workdir))
    model = model_for(config.model, batcher)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batcher.sample())
    split = split_arrays(shapes, large_tables(model.tables, config.train.large_table_rows))
    params = checkpoints.load_on_one_device(workdir / "weights", shapes, split)
    return SavedRun(config, Coder(batcher, DataSettings.of(config.data)), Scorer(model, params))
