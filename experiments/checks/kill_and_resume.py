"""Kills runs with SIGKILL at random moments, resumes each, and compares with a run never stopped.

python -m experiments.checks.kill_and_resume [--kills=20] [--seed=0]

Each kill has a run of its own. They take turns among the phases of a run, and come a random time
after the files that mark the phase appear.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
from absl import app, flags

from bst_jax.core.files import read_json
from bst_jax.training.checkpoints import arrays_in

_KILLS = flags.DEFINE_integer("kills", 20, "How many runs to kill.")
_SEED = flags.DEFINE_integer("seed", 0, "Of the moments.")

# Sampled negatives, dropout, Adam, averaged weights and early stopping all have state to lose.
SETTINGS = {
    "data.shop.users": 150,
    "data.shop.events_per_user": 20,
    "data.columns.label": "",
    "data.columns.true_probability": "",
    "data.max_history": 5,
    "data.features.user": "",
    "data.features.item": "",
    "data.features.crosses": "",
    "model.mlp_dims": 16,
    "train.batch_size": 64,
    "train.num_epochs": 30,
    "train.patience": 3,
    "train.checkpoint_every_steps": 15,
    "train.refit": True,
}
# phase: (a glob that marks its start, the longest wait after that in seconds)
PHASES = {
    "saving": ("run/checkpoints/90.partial*", 0.05),
    "refitting": ("run/checkpoints/refit-*/15", 0.05),
    "training and validating": ("run/checkpoints/45", 0.5),
    "preparing": ("cache/stores/*.partial", 0.1),
    "scoring test": ("run/.results/weights*", 0.3),
    "compiling": ("run/run.json", 1.0),
}


def start(folder: Path) -> subprocess.Popen:
    command = [sys.executable, "-m", "bst_jax.main", "--config=configs/base.py:best"]
    command += [f"--workdir={folder / 'run'}"]
    command += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    environment = os.environ | {"BST_JAX_CACHE": str(folder / "cache")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(folder: Path) -> tuple[list[float], dict]:
    """The test scores and the delivered weights, and the metrics."""
    process = start(folder)
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(output)
    scores = pq.read_table(folder / "run" / "predictions.parquet")["score"].to_pylist()
    for _, weights in sorted(arrays_in(folder / "run" / "weights").items()):
        scores += weights.ravel().tolist()
    return scores, read_json(folder / "run" / "metrics.json")


def kill_during(folder: Path, phase: str, rng: random.Random) -> None:
    mark, longest_wait = PHASES[phase]
    process = start(folder)
    while process.poll() is None and not any(folder.glob(mark)):
        time.sleep(0.002)
    time.sleep(rng.uniform(0, longest_wait))
    process.kill()
    output, _ = process.communicate()
    if process.returncode >= 0:
        sys.exit(f"The run ended before its kill, with status {process.returncode}:\n{output}")


def main(_: list[str]) -> int:
    rng, same = random.Random(_SEED.value), 0
    with tempfile.TemporaryDirectory() as scratch:
        expected_scores, expected = finish(Path(scratch, "whole"))
        for number in range(_KILLS.value):
            folder, phase = Path(scratch, str(number)), list(PHASES)[number % len(PHASES)]
            if phase != "compiling":
                shutil.copytree(Path(scratch, "whole/cache/compiled"), folder / "cache/compiled")
            kill_during(folder, phase, rng)
            scores, metrics = finish(folder)
            keys = ("valid", "test", "steps", "best_step")
            identical = scores == expected_scores and all(metrics[k] == expected[k] for k in keys)
            same += identical
            print(
                f"Killed while {phase}; resumed from step {metrics['resumed_from_step']} of "
                f"{metrics['steps']}: {'identical' if identical else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{same} of {_KILLS.value} kills gave identical scores.")
    return same != _KILLS.value


if __name__ == "__main__":
    app.run(main)
