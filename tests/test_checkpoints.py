import json
import sys

import jax
import numpy as np

from bst_jax.data.prepare import prepare_store
from bst_jax.training import checkpoints
from bst_jax.training.trainer import Trainer
from tests.helpers import finish, shop_config, start
from tests.test_model import VARIANTS


def trainers():
    for name, options in VARIANTS.items():
        config = shop_config({f"model.{key}": value for key, value in options.items()})
        yield name, Trainer(config, prepare_store(config.data))


def test_every_model_and_option_scores_the_same_in_a_new_process(tmp_path):
    expected, rng = {}, np.random.default_rng(0)
    for name, trainer in trainers():
        shapes = trainer.state_shapes().params()
        params = jax.tree.map(lambda s: np.float32(rng.normal(0, 0.3, (1, *s.shape))), shapes)
        checkpoints.save(tmp_path / name, params, trainer.split_arrays(params))
        expected[name] = trainer.score(params, trainer.splits["test"]).tolist()
    output = finish(start("tests.test_checkpoints", tmp_path))
    assert json.loads(output.splitlines()[-1]) == expected


if __name__ == "__main__":
    from pathlib import Path

    scores = {}
    for name, trainer in trainers():
        shapes = trainer.state_shapes().params()
        params, _ = checkpoints.load(Path(sys.argv[1], name), shapes, trainer.split_arrays(shapes))
        scores[name] = trainer.score(params, trainer.splits["test"]).tolist()
    print(json.dumps(scores))
