"""The command `bst_jax.serve`: its errors at the start, and its life as a process."""

import shutil
import signal
import socket
import sys

import pytest

from tests.commands import finish, run_command
from tests.service.clients import NOW, serving, shown_rows, wait_for_line, write_shop


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("serve") / "run")


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Runs the command in this process on a run that does not exist, so it can never listen."""
    monkeypatch.delenv("BST_JAX_TOKEN", raising=False)

    def refusal(*flags):
        folders = (f"--workdir={tmp_path / 'none'}", f"--state={tmp_path / 'state'}", "--port=0")
        output = run_command("bst_jax.serve", *folders, *flags, status=1)
        assert output.startswith("Error: ") and "Traceback" not in output
        return output

    on_hangup = signal.getsignal(signal.SIGHUP)
    yield refusal
    signal.signal(signal.SIGHUP, on_hangup)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--state=", "Give --workdir=RUN and --state=DIR"),
        ("--learn_every=0", "none"),
        ("--learn_every=-1", "learn_every"),
        ("--learn_every=nan", "learn_every"),
        ("--port=70000", "port"),
        ("--config.data.encoding=cp1252", "takes no --config.data.encoding"),
    ],
)
def test_a_bad_flag_is_named(refusal, flag, cause):
    assert cause in refusal(flag)


def test_another_address_is_refused_before_any_socket_is_made(refusal, monkeypatch):
    monkeypatch.setattr("bst_jax.service.server._bound_socket", None)
    assert "BST_JAX_TOKEN" in refusal("--host=0.0.0.0")


def test_a_port_in_use_is_named(refusal):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1, port {port}" in refusal(f"--port={port}")


def test_without_the_extra_it_says_how_to_install_it(refusal, monkeypatch):
    monkeypatch.delitem(sys.modules, "bst_jax.service.server", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'pip install ".[serve]"' in refusal()


def test_a_service_survives_a_kill_reloads_on_sighup_and_stops_on_sigterm(run, tmp_path, refusal):
    workdir = shutil.copytree(run, tmp_path / "run")
    flags = (f"--workdir={workdir}", f"--state={tmp_path / 'state'}", "--learn_every=0")
    rank = {"candidates": ["i30", "i31", "i32"], "user": "new"}
    with serving(*flags) as (_, client):
        events = shown_rows("new", rank["candidates"], NOW, clicked=["i31"])
        client.post("/observe", json={"events": events}).raise_for_status()
        ranked = client.post("/rank", json=rank).raise_for_status().json()
        assert "state" in refusal(*flags)

    with serving(*flags, BST_JAX_TOKEN="secret") as (process, client):
        assert client.post("/rank", json=rank).status_code == 401
        client.headers["Authorization"] = "Bearer secret"
        assert client.post("/rank", json=rank).json() == ranked

        shutil.rmtree(workdir)
        process.send_signal(signal.SIGHUP)
        wait_for_line(process, "the earlier run is still served")
        assert client.post("/reload", json={}).status_code == 422
        assert client.post("/rank", json=rank).json() == ranked

        process.terminate()
        assert "Traceback" not in finish(process)
