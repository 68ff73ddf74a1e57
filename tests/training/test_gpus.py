"""Each process gets GPUs of its own. The GPUs are a script's answers, and JAX opens no device."""

import json
import logging
import os
import sys

import jax
import pytest
from jax._src import xla_bridge

from bst_jax import UserError
from bst_jax.training import gpus, hosts
from tests.commands import finish, start
from tests.training.test_devices import free_port

FOUR = ["GPU-a1", "GPU-b2", "GPU-c3", "GPU-d4"]
OTHER_FOUR = ["GPU-e5", "GPU-f6", "GPU-g7", "GPU-h8"]


def gpu_host(folder, uuids):
    """Returns the environment of a host that has these GPUs and a plugin for them."""
    (folder / "jax_plugins").mkdir()
    script = folder / "nvidia-smi"
    script.write_text("#!/bin/sh\n" + "".join(f"echo {uuid}\n" for uuid in uuids))
    script.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """JAX's settings on a host with four GPUs."""
    values = {"jax_platforms": None}
    monkeypatch.setenv("PATH", gpu_host(tmp_path, FOUR)["PATH"])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("JAX_LOCAL_DEVICE_IDS", raising=False)
    config = type("Config", (), {"values": values, "update": values.__setitem__})
    monkeypatch.setattr(gpus, "jax", type("Jax", (), {"config": config}))
    return values


@pytest.fixture
def warnings(monkeypatch):
    lines = []
    logger = logging.Logger("gpus")
    logger.addFilter(lambda record: lines.append(record.getMessage()))
    monkeypatch.setattr(gpus, "logger", logger)
    return lines


def among(others, index=0):
    """Returns an exchange with processes that were offered these GPUs."""

    def exchange(message):
        messages = [json.dumps(offer) for offer in others]
        messages.insert(index, message)
        return messages, index

    return exchange


@pytest.mark.parametrize(
    ("offers", "shares"),
    [
        ([FOUR] * 4, [[gpu] for gpu in FOUR]),
        ([FOUR, OTHER_FOUR], [FOUR, OTHER_FOUR]),
        ([FOUR, OTHER_FOUR] * 2, [FOUR[:2], OTHER_FOUR[:2], FOUR[2:], OTHER_FOUR[2:]]),
        ([FOUR] * 3, [[gpu] for gpu in FOUR[:3]]),
        ([FOUR, OTHER_FOUR[:2]], [FOUR[:2], OTHER_FOUR[:2]]),
        ([FOUR[1:2], FOUR[:1]], [FOUR[1:2], FOUR[:1]]),
        ([[], []], [[], []]),
    ],
)
def test_processes_get_equally_many_gpus_and_share_none(offers, shares):
    assert gpus.divide(offers) == shares


@pytest.mark.parametrize(
    ("offers", "cause"),
    [
        ([FOUR[:1]] * 2, "processes 0, 1 each need a GPU, but together they see only 1"),
        ([FOUR[:2], FOUR[1:3]], "processes 0 and 1 .* both have GPU-b2"),
    ],
)
def test_processes_that_would_share_a_gpu_are_refused(offers, cause):
    with pytest.raises(UserError, match=cause):
        gpus.divide(offers)


@pytest.mark.parametrize(
    ("environment", "ordinals", "unused"),
    [
        ({}, "0,1,2,3", None),
        ({"CUDA_VISIBLE_DEVICES": "3, 1"}, "0,1", "0 (GPU-a1), 2 (GPU-c3)."),
        ({"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-c3,0"}, "0,1,2", "3 (GPU-d4)."),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,7,3"}, "0,1,2", "3 (GPU-d4)."),
        ({"JAX_LOCAL_DEVICE_IDS": "1,2,3"}, "1,2,3", "0 (GPU-a1)."),
        ({"CUDA_VISIBLE_DEVICES": ""}, None, None),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None, None),
        ({"CUDA_VISIBLE_DEVICES": "4,5", "PATH": ""}, "0,1", None),
        ({"PATH": ""}, None, None),
    ],
)
def test_a_process_keeps_to_the_gpus_that_it_was_given(
    settings, warnings, monkeypatch, environment, ordinals, unused
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    gpus.take_share(among([]))
    assert settings.get("jax_cuda_visible_devices") == ordinals
    assert [f"unused: {unused}" in line for line in warnings] == ([True] if unused else [])


def test_only_a_hosts_first_process_names_its_unused_gpus(settings, warnings):
    for index in (2, 1):
        gpus.take_share(among([FOUR, FOUR], index))
        assert settings["jax_cuda_visible_devices"] == str(index)
    assert not warnings
    gpus.take_share(among([OTHER_FOUR, FOUR, FOUR], 1))
    assert len(warnings) == 1 and "unused: 3 (GPU-d4)." in warnings[0]


def test_processes_on_the_cpu_may_outnumber_the_gpus(settings):
    settings["jax_platforms"] = "cpu"
    offered = []
    gpus.take_share(lambda message: (offered.append(message) or [message] * 5, 0))
    assert offered == ["[]"] and "jax_cuda_visible_devices" not in settings


def joining(folder, uuids, coordinator, index, port, **environment):
    folder.mkdir()
    environment |= gpu_host(folder, uuids) | {
        "JAX_PLATFORMS": "",
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(uuids)))),
        "JAX_COORDINATOR_PORT": str(port),
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
        "TPU_SKIP_MDS_QUERY": "1",  # JAX then asks no metadata server, even on a TPU's host.
    }
    return start("tests.training.test_gpus", folder, coordinator, index, **environment)


def test_processes_that_were_started_by_hand_split_their_hosts_gpus(tmp_path):
    port = free_port()
    processes = [joining(tmp_path / str(n), FOUR, f"127.0.0.1:{port}", n, port) for n in (0, 1)]
    first, second = map(finish, processes)
    assert "JAX opens [0, 1]" in first and "JAX opens [2, 3]" in second


def test_one_slurm_task_a_node_gets_all_the_nodes_gpus(tmp_path):
    port = free_port()
    slurm = {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_NTASKS": "2"}
    slurm["SLURM_LOCALID"] = "0"
    processes = [
        joining(tmp_path / str(n), uuids, "auto", n, port, SLURM_PROCID=str(n), **slurm)
        for n, uuids in enumerate([FOUR, OTHER_FOUR])
    ]
    assert all("JAX opens [0, 1, 2, 3]" in output for output in [*map(finish, processes)])


def join_without_opening_devices(folder, coordinator, index):
    sys.path.append(folder)
    jax.devices = list
    hosts.join(coordinator, 2, int(index))
    print("JAX opens", xla_bridge._options_from_jax_configs("cuda").get("visible_devices", "all"))


if __name__ == "__main__":
    join_without_opening_devices(*sys.argv[1:])
