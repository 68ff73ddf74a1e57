"""This check shows that a run which is killed and resumed ends exactly as one that never stopped.

    python -m experiments.checks.kill_and_resume [--kills=20] [--seed=0]

Each kill is a SIGKILL, and has a separate run. The kills take turns among the phases of a run, such
as preparing or saving. Each comes a random time after the file that marks its phase appears.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
from absl import app, flags

from bst_jax.core.files import read_json
from bst_jax.training.checkpoints import load_arrays

_KILLS = flags.DEFINE_integer("kills", 20, "How many runs to kill.")
_SEED = flags.DEFINE_integer("seed", 0, "The seed of the kills' random delays.")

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
_COMPARED_METRICS = ("valid", "test", "steps", "best_step")


class Phase(NamedTuple):
    """A `Phase` is a part of a run in which it may be killed."""

    marker: str  # a glob of the files that appear when the phase starts
    max_delay: float  # The kill comes up to this many seconds later.


PHASES = {
    "saving": Phase("run/checkpoints/90.partial*", 0.05),
    "replaying": Phase("run/checkpoints/replay-*/*/*[0-9]", 0.05),
    "training and validating": Phase("run/checkpoints/45", 0.5),
    "preparing": Phase("cache/stores/*.partial", 0.1),
    "scoring test": Phase("run/.results/weights*", 0.3),
    "compiling": Phase("run/run.json", 1.0),
}


class Result(NamedTuple):
    """A `Result` is what a finished run is compared by."""

    numbers: list[float]  # every test score, and then every delivered weight
    metrics: dict  # the content of metrics.json

    def matches(self, other: "Result") -> bool:
        """Returns whether both runs have exactly the same scores, weights and metrics."""
        same_metrics = all(self.metrics[key] == other.metrics[key] for key in _COMPARED_METRICS)
        return same_metrics and self.numbers == other.numbers


def start_run(folder: Path) -> subprocess.Popen:
    """Starts or resumes a run, which keeps its workdir and its cache in `folder`."""
    command = [sys.executable, "-m", "bst_jax.main", "--config=configs/base.py:best"]
    command += [f"--workdir={folder / 'run'}"]
    command += [f"--config.{key}={value}" for key, value in SETTINGS.items()]
    environment = os.environ | {"BST_JAX_CACHE": str(folder / "cache")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_to_the_end(folder: Path) -> Result:
    """Starts or resumes a run, and returns its result."""
    process = start_run(folder)
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(output)
    numbers = pq.read_table(folder / "run" / "predictions.parquet")["score"].to_pylist()
    for _, weights in sorted(load_arrays(folder / "run" / "weights").items()):
        numbers += weights.ravel().tolist()
    return Result(numbers, read_json(folder / "run" / "metrics.json"))


def kill_during(folder: Path, phase: Phase, rng: random.Random) -> None:
    """Starts a run, and kills it soon after it has reached this phase."""
    process = start_run(folder)
    while process.poll() is None and not any(folder.glob(phase.marker)):
        time.sleep(0.002)
    time.sleep(rng.uniform(0, phase.max_delay))
    process.kill()
    output, _ = process.communicate()
    if process.returncode >= 0:  # The status of a killed process is negative.
        sys.exit(f"The run ended before its kill, with status {process.returncode}:\n{output}")


def main(_: list[str]) -> int:
    """Prints the outcome of each kill, and returns the status 1 if any changed the result."""
    rng = random.Random(_SEED.value)
    phase_names = list(PHASES)
    identical_count = 0
    with tempfile.TemporaryDirectory() as scratch:
        expected = run_to_the_end(Path(scratch, "whole"))
        for number in range(_KILLS.value):
            folder = Path(scratch, str(number))
            phase_name = phase_names[number % len(phase_names)]
            if phase_name != "compiling":  # The other runs save time with the compiled programs.
                shutil.copytree(Path(scratch, "whole/cache/compiled"), folder / "cache/compiled")
            kill_during(folder, PHASES[phase_name], rng)
            result = run_to_the_end(folder)

            is_identical = result.matches(expected)
            if is_identical:
                identical_count += 1
            metrics = result.metrics
            print(
                f"Killed while {phase_name}; resumed from step {metrics['resumed_from_step']} of "
                f"{metrics['steps']}: {'identical' if is_identical else 'DIFFERENT'}",
                flush=True,
            )
    print(f"{identical_count} of {_KILLS.value} kills gave identical scores.")
    return 0 if identical_count == _KILLS.value else 1


if __name__ == "__main__":
    app.run(main)
