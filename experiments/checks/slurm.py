"""Runs the Slurm script of docs/sweeps.md on a one-node Slurm of its own, with a requeue.

python -m experiments.checks.slurm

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

SHARDS, AT_A_TIME = 3, 2  # So one shard starts late, and the others must not wait for it.
SMALL = [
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
SETTINGS = """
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


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_for(condition: Callable[[], object], what: str, seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Gave up waiting for {what}.")
        time.sleep(0.1)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def one_node_slurm(folder: Path) -> Iterator[None]:
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(host).startswith("127."):  # Slurm listens on this name's address.
        sys.exit(f"The name {host} must resolve to a loopback address.")
    ports = free_port(), free_port()
    settings = SETTINGS.format(host=host, ports=ports, folder=folder, cpus=AT_A_TIME)
    (folder / "slurm.conf").write_text(settings)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    output_of("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with ExitStack() as stack, (folder / "daemons.log").open("w") as log:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(daemon.terminate)
            wait_for((folder / "munge.socket").exists, "munged", 30)
        wait_for(lambda: output_of("sinfo", "-h", "-o%t") == "idle", "the node", 60)
        stack.callback(output_of, "scancel", "--me")
        yield


def documented_script() -> str:
    page = (Path(__file__).parents[2] / "docs" / "sweeps.md").read_text()
    (script,) = re.findall(r"```sh\n(#!/bin/bash\n#SBATCH.*?)```", page, re.DOTALL)
    return script


def requeue(task: str) -> None:
    output_of("scontrol", "requeue", task)
    wait_for(lambda: output_of("squeue", "-h", "-j", task, "-o%t") == "PD", "the requeue")
    output_of("scontrol", "update", f"JobId={task}", "StartTime=now")  # Else it waits 2 minutes.


def run_with_a_requeue(script: Path, folder: Path) -> None:
    shards, logs = f"--array=0-{SHARDS - 1}", f"--output={folder}/shard-%a.log"
    job = output_of("sbatch", "--parsable", shards, logs, "--open-mode=append", script, *SMALL)
    wait_for(lambda: list(folder.glob("depth/trials/*/checkpoints/*0")), "a checkpoint")
    requeue(f"{job}_0")
    requeue(f"{job}_1")
    wait_for(lambda: not output_of("squeue", "-h"), "the jobs")
    jobs = output_of("scontrol", "show", "job", "-o")
    states, restarts = (re.findall(rf"{key}=(\w+)", jobs) for key in ("JobState", "Restarts"))
    print(f"Jobs: {', '.join(states)}. Restarts: {sum(map(int, restarts))}.")
    if states != ["COMPLETED"] * SHARDS or set(restarts) == {"0"}:
        sys.exit("".join(path.read_text() for path in sorted(folder.glob("shard-*.log"))))


def scores(workdir: Path) -> list:
    rows = []
    for name in ("tuning.csv", "results.csv"):
        with (workdir / name).open() as file:
            keys = ("folder", "status", "valid_logloss", "test_logloss")
            rows += [[row[key] for key in keys] for row in csv.DictReader(file)]
    return [rows, read_json(workdir / "verdicts.json")]


def main() -> None:
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), Path(name, "sweep.sh")
        script.write_text(documented_script())
        os.environ["SCRATCH"] = name
        with one_node_slurm(folder):
            print(output_of("sinfo", "--version"))
            run_with_a_requeue(script, folder)
        (folder / "depth").rename(folder / "sharded")
        os.environ.update(SLURM_ARRAY_TASK_ID="0", SLURM_ARRAY_TASK_COUNT="1")
        output_of("bash", script, *SMALL)
        if scores(folder / "sharded") != scores(folder / "depth"):
            sys.exit("The shards' results differ from those of one process.")
        logs = "".join(path.read_text() for path in folder.glob("shard-*.log"))
        print(f"{logs.count('Interrupted.')} shards were interrupted, and went on.")
        print(f"All {len(scores(folder / 'depth')[0])} trials have the scores of one process.")


if __name__ == "__main__":
    main()
