"""experiments/hardware.sh and its benchmark, on machines that are made of files and scripts."""

import importlib.util
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from experiments.speed import worker
from experiments.speed.workload import Work
from tests.helpers import ROOT

# It notes each call, and says that it has every module but those in $LACKS.
PYTHON = """#!/bin/sh
echo "[$JAX_PLATFORMS] $*" >> "$CALLS"
for module in $LACKS; do
  case "$*" in *"find_spec('$module')"*) exit 1 ;; esac
done
"""


def hardware_calls(folder, devices=(), flags=(), **environment):
    """Returns the script's calls of Python, on a machine with these files in /dev."""
    for device in devices:
        path = folder / "dev" / device
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    programs = folder / "bin"
    programs.mkdir()
    (programs / "dirname").symlink_to(shutil.which("dirname"))
    (programs / "python").write_text(PYTHON)
    (programs / "python").chmod(0o755)
    text = (ROOT / "experiments/hardware.sh").read_text()
    for device in ("accel", "vfio"):
        text = text.replace(f"/dev/{device}", f"{folder}/dev/{device}")
    script = programs / "hardware.sh"
    script.write_text(text)
    environment |= {"PATH": str(programs), "CALLS": str(folder / "calls")}
    subprocess.run([shutil.which("bash"), script, *flags], env=environment, check=True)
    return (folder / "calls").read_text()


@pytest.mark.parametrize(
    ("devices", "environment", "platforms"),
    [
        (["vfio/vfio", "vfio/0"], {}, "tpu,cpu"),
        (["vfio/vfio", "vfio/12"], {}, "tpu,cpu"),
        (["accel0"], {}, "tpu,cpu"),
        (["vfio/vfio"], {}, ""),
        (["vfio/0"], {"JAX_PLATFORMS": "cpu"}, "cpu"),
    ],
)
def test_the_script_finds_every_kind_of_tpu(tmp_path, devices, environment, platforms):
    calls = hardware_calls(tmp_path, devices, **environment)
    assert f"[{platforms}] -m pytest" in calls
    assert ("-n 0" in calls) == ("tpu" in platforms)


def test_the_script_installs_only_when_it_is_asked_to(tmp_path_factory):
    assert " pip " not in hardware_calls(tmp_path_factory.mktemp("machine"))
    flags = ["--install", "--rounds=1"]
    calls = hardware_calls(tmp_path_factory.mktemp("machine"), ["vfio/0"], flags)
    assert "jax[tpu]" in calls and "--install" not in calls and calls.endswith("--rounds=1\n")


@pytest.mark.parametrize(("lacks", "left_out"), [("xdist", "--dist"), ("pytest", "-m pytest")])
def test_the_script_goes_on_without_a_tool(tmp_path, lacks, left_out):
    calls = hardware_calls(tmp_path, LACKS=lacks)
    assert left_out not in calls and "-m experiments.speed" in calls


def test_only_the_scripts_plugin_skips_a_test_that_lacks_a_package(tmp_path):
    (tmp_path / "test_module.py").write_text("import absent_package")
    (tmp_path / "test_functions.py").write_text(
        "def test_lacking(): import absent_package\n"
        "def test_broken_import(): import json.absent\n"
        "def test_wrong(): assert not \"No module named 'json'\"\n"
        "def test_right(): pass\n"
    )

    def summary(*flags):
        command = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", *flags]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return done.stdout.decode()

    assert "3 failed, 1 passed, 1 error" in summary()
    skipping = summary("-rs", "-p", "tests.skip_missing")
    assert "2 failed, 1 passed, 2 skipped" in skipping
    assert "absent_package is not installed" in skipping


@pytest.mark.parametrize(("visible", "shown"), [(None, "0"), ("3,1", "3"), ("", "")])
def test_both_sides_of_the_benchmark_see_one_gpu(monkeypatch, visible, shown):
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", environment)
    worker.show_one_gpu()
    assert environment == {"CUDA_VISIBLE_DEVICES": shown}


@pytest.mark.parametrize("scoring", [False, True])
def test_the_peer_uses_tf32_where_we_do(tmp_path, monkeypatch, scoring):
    torch = MagicMock()
    torch.nn.Linear = object
    monkeypatch.setitem(sys.modules, "torch", torch)
    for name in ("torch_rechub.basic.features", "torch_rechub.models.ranking"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    spec = importlib.util.find_spec("experiments.speed.peer")
    peer = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(peer)
    peer._model = MagicMock()
    peer.Peer(Work("", scoring=scoring), tmp_path, sparse=False)
    assert torch.backends.cuda.matmul.allow_tf32 is not scoring


@pytest.mark.parametrize(
    ("installed", "ours", "sides"),
    [
        (True, ["cpu"], ["ours", "dense", "sparse"]),
        (True, ["tpu"] * 4, ["ours"]),
        (True, ["gpu"], ["ours"]),
        (False, ["cpu"], ["ours"]),
    ],
)
def test_the_peer_is_timed_only_on_our_devices(tmp_path, monkeypatch, installed, ours, sides):
    def fake_worker(side, work, folder):
        return SimpleNamespace(devices=ours if side == "ours" else ["cpu"], finish=dict)

    monkeypatch.setattr(worker, "Worker", fake_worker)
    monkeypatch.setattr(worker, "find_spec", lambda name: installed)
    assert list(worker.start_workers(Work(""), tmp_path)) == sides
