"""The benchmark against a release takes turns, and its probes work on this checkout."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config
from bst_jax.exporting.writing import write_onnx
from bst_jax.serving.saved import open_run
from experiments.speed.release import sides
from experiments.speed.release.logs import Logs
from experiments.speed.release.plan import INTERFACE_LOGS, all_tasks
from experiments.speed.release.probes import first_rank, methods, onnx_requests, training
from experiments.speed.release.results import take_turns
from experiments.speed.release.sides import Figure, Side
from tests.helpers import ROOT, TINY, impressions, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """A folder of logs that holds only an invented one, in Globo's place."""
    folder = tmp_path_factory.mktemp("data")
    (folder / "globo").mkdir()
    for name, rows in zip(("impressions", "other_clicks"), impressions(), strict=True):
        for row in rows:
            row["timestamp"] = datetime.datetime(1970, 1, 1) + datetime.timedelta(
                0, row["timestamp"]
            )
        pq.write_table(pa.Table.from_pylist(rows), folder / "globo" / f"{name}.parquet")
    return Logs(folder, folder / "scratch")


def test_a_log_is_cut_at_one_time_and_a_missing_one_is_named(logs):
    files = logs.files("globo")
    whole, old, new = (pq.read_table(keys["data.path"]) for keys in files[:3])
    assert old.to_pylist() + new.to_pylist() == whole.to_pylist()
    assert pq.read_table(files.table).to_pylist() == whole.to_pylist()
    assert max(old["timestamp"].to_pylist()) < min(new["timestamp"].to_pylist())

    tasks = all_tasks(INTERFACE_LOGS)
    assert len({task.name for task in tasks}) == len(tasks)
    runnable = {task.log for task in tasks if not logs.missing_file(task.log)}
    assert runnable == {"globo", "random", "random-long", ""}


def test_the_sides_take_turns_and_a_failure_keeps_the_earlier_rows(tmp_path, monkeypatch):
    (tmp_path / "runner.py").symlink_to(sides._PROBES / "runner.py")
    (tmp_path / "fake.py").write_text(
        "def figures(value, diary):\n"
        "    for title, unit in [('a', 'ms'), ('a', 'ms'), ('b', 'rows/s')]:\n"
        "        print('Chatter is no figure.')\n"
        "        with open(diary, 'a') as file: file.write(str(value))\n"
        "        yield title, value, unit\n"
        "    raise ValueError('out of luck')\n"
    )
    monkeypatch.setattr(sides, "_PROBES", tmp_path)
    diary = tmp_path / "diary"
    figures = {
        name: Side(name, ROOT, tmp_path / name).probe("fake", tmp_path, value=value, diary=diary)
        for name, value in (("new", 1), ("old", 4))
    }
    rows, error = take_turns("a log", figures)
    assert diary.read_text() == "141414"
    assert [list(row.values()) for row in rows] == [
        ["a", "a log", "ms", "1", "4", "4.00 (4.00–4.00)"],
        ["b", "a log", "rows/s", "1", "4", "0.25"],
    ]
    assert "new failed" in str(error) and "out of luck" in str(error)


def test_work_that_one_side_lacks_has_no_ratio():
    def task(value):
        yield Figure("learn", value, "s")

    (row,), error = take_turns("a log", {"new": task(2.5), "old": task(None)})
    assert (row["new"], row["old"], row["Times as fast"], error) == ("2.5", "", "", None)


def test_the_probes_work_on_this_checkout(logs, tmp_path):
    files = logs.files("globo")
    run = tmp_path / "run"
    untrained_run(load_config("log.py", TINY | files.old), run)
    write_onnx(open_run(run), tmp_path / "onnx")
    keys = TINY | files.whole | {"train.num_epochs": 8}
    figures = [
        *training.figures("log.py", keys, rows=32, rounds=1),
        *first_rank.figures(run, files.table, start_time=0),
        *methods.figures(run, files.table, files.new["data.path"], False, False, rounds=1),
        *onnx_requests.figures(tmp_path / "onnx/model.onnx", files.old, files.new, rounds=1),
    ]
    assert {"Training", "rank of 25 candidates"} < {title for title, _, _ in figures}
    assert all(value > 0 for _, value, _ in figures)
