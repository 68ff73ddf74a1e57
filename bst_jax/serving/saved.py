"""What a finished run's folder holds for scoring."""

from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax import run_folder
from bst_jax.data.store import EventStore
from bst_jax.model.click_model import parameter_shapes
from bst_jax.model.spec import ModelSpec
from bst_jax.serving.coder import Coder
from bst_jax.training import checkpoints
from bst_jax.training.setup import model_spec
from bst_jax.training.step import Params


@dataclass(frozen=True)
class SavedRun:
    config: ConfigDict
    coder: Coder
    spec: ModelSpec
    params: Params


def open_run(workdir: Path) -> SavedRun:
    config = run_folder.finished_config(workdir)
    coder = Coder(EventStore(workdir / "store"), config.data)
    spec = model_spec(config.model, coder.batcher)
    batch = coder.batcher.candidates(0, coder.store["train_rows"][:1])
    params = checkpoints.load_on_one_device(workdir / "weights", parameter_shapes(spec, batch))
    return SavedRun(config, coder, spec, params)
