"""This check runs the Slurm script of docs/sweeps.md on a private one-node Slurm.

    python -m experiments.checks.slurm

It submits a small sweep as an array of shards, and requeues two of them while they train. The
results must be those of the same sweep in one process.

It needs Slurm's and MUNGE's programs (in Debian: slurmctld, slurmd, slurm-client and munge), and
root, since slurmd starts jobs as their users. The daemons listen on loopback, and stop at the end.
"""

import csv
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bst_jax.core.files import read_json

SHARDS = 3
NODE_CPUS = 2  # So one shard starts late, and the others must not wait for it.
SMALL_SWEEP_FLAGS = [
    *(f"--config.data.features.{scope}=" for scope in ("user", "item", "context", "crosses")),
    "--config.data.shop.users=300",
    "--config.data.max_history=5",
    "--config.model.mlp_dims=16",
    "--config.model.num_heads=2",
    "--config.grid.model.num_blocks=1,2",
    "--config.train.num_epochs=4",
    "--config.train.evals_per_epoch=1",
    "--config.train.checkpoint_every_steps=40",
    "--config.tune.train.learning_rate=x0.1,x1,x4",
    "--config.seeds=0,1",
]
SLURM_CONF_TEMPLATE = """
ClusterName=check
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
MpiDefault=none
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


def run_command(*command: str | Path) -> str:
    """Runs a command and returns its output. It raises if the command fails."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_for(condition: Callable[[], object], what: str, seconds: float = 900) -> None:
    """Waits until the condition holds, or exits with a message that names `what`."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.1)


def free_port() -> int:
    """Returns a loopback port that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    """Runs Slurm's daemons during the block, with all their files in `folder`."""
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(host).startswith("127."):  # Slurm listens on this name's address.
        sys.exit(f"The name {host} must resolve to a loopback address.")
    ports = [free_port(), free_port()]
    settings = SLURM_CONF_TEMPLATE.format(host=host, ports=ports, folder=folder, cpus=NODE_CPUS)
    (folder / "slurm.conf").write_text(settings)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    # MUNGE is the service by which Slurm's daemons authenticate each other.
    run_command("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with ExitStack() as stack, (folder / "daemons.log").open("w") as log:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists, "munged", 30)
        wait_for(lambda: run_command("sinfo", "-h", "-o%t") == "idle", "the node", 60)
        stack.callback(run_command, "scancel", "--me")
        yield


def documented_script() -> str:
    """Returns the batch script that docs/sweeps.md shows."""
    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text()
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)
    return script


def requeue(task: str) -> None:
    """Interrupts a task of the array, as a preemption would, and lets it start again at once."""
    run_command("scontrol", "requeue", task)
    wait_for(lambda: run_command("squeue", "-h", "-j", task, "-o%t") == "PD", "the requeue")
    run_command("scontrol", "update", f"JobId={task}", "StartTime=now")  # Else it waits 2 minutes.


def run_with_a_requeue(script: Path, folder: Path) -> None:
    """Runs the sweep as a job array. It exits unless all shards complete, and some restarted."""
    shards = f"--array=0-{SHARDS - 1}"
    logs = f"--output={folder}/shard-%a.log"
    job = run_command(
        "sbatch", "--parsable", shards, logs, "--open-mode=append", script, *SMALL_SWEEP_FLAGS
    )
    wait_for(lambda: list(folder.glob("depth/trials/*/checkpoints/*0")), "a checkpoint")
    requeue(f"{job}_0")
    requeue(f"{job}_1")
    wait_for(lambda: not run_command("squeue", "-h"), "the jobs")

    jobs = run_command("scontrol", "show", "job", "-o")
    states = re.findall(r"JobState=(\w+)", jobs)
    restarts = re.findall(r"Restarts=(\w+)", jobs)
    print(f"Jobs: {', '.join(states)}. Restarts: {sum(map(int, restarts))}.")
    if states != ["COMPLETED"] * SHARDS or set(restarts) == {"0"}:
        sys.exit("".join(path.read_text() for path in sorted(folder.glob("shard-*.log"))))


def trial_scores(workdir: Path) -> list[list[str]]:
    """Returns the folder, the status and the log losses of each trial of a sweep."""
    keys = ("folder", "status", "valid_logloss", "test_logloss")
    trials = []
    for name in ("tuning.csv", "results.csv"):
        with (workdir / name).open() as file:
            for row in csv.DictReader(file):
                trials.append([row[key] for key in keys])
    return trials


def have_same_results(sweep: Path, other: Path) -> bool:
    """Returns whether two sweeps have the same trials, scores and verdicts."""
    same_verdicts = read_json(sweep / "verdicts.json") == read_json(other / "verdicts.json")
    return same_verdicts and trial_scores(sweep) == trial_scores(other)


def main() -> None:
    """Runs the sweep under Slurm and then in one process, and compares the two."""
    # The script calls `python`, which must be this one.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        script = folder / "sweep.sh"
        script.write_text(documented_script())
        os.environ["SCRATCH"] = scratch  # The script's workdir is $SCRATCH/depth.
        with one_node_slurm(folder):
            print(run_command("sinfo", "--version"))
            run_with_a_requeue(script, folder)
        (folder / "depth").rename(folder / "sharded")

        os.environ.update(SLURM_ARRAY_TASK_ID="0", SLURM_ARRAY_TASK_COUNT="1")
        run_command("bash", script, *SMALL_SWEEP_FLAGS)
        if not have_same_results(folder / "sharded", folder / "depth"):
            sys.exit("The shards' results differ from those of one process.")

        logs = "".join(path.read_text() for path in folder.glob("shard-*.log"))
        print(f"{logs.count('Interrupted.')} shards were interrupted, and went on.")
        print(f"All {len(trial_scores(folder / 'depth'))} trials have the scores of one process.")


if __name__ == "__main__":
    main()
