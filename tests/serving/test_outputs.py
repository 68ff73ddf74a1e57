"""An output destroys nothing but an earlier output, joins no log, and holds no formula."""

import csv
import gzip
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import UserError, load_run
from bst_jax.data.layouts import find_files
from bst_jax.data.reading.output_records import mark_export
from bst_jax.data.reading.sources import find_training_table
from bst_jax.data.store.content import content_digest
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.exporting.writing import write_jax
from bst_jax.reports.text_tables import spreadsheet_cell
from bst_jax.runs.stored import StoredRun
from bst_jax.serving.destination import check_export, check_output
from bst_jax.serving.output import write_scored
from bst_jax.serving.saved import open_run
from bst_jax.settings import DataSettings
from tests.commands import run_command
from tests.helpers import log_config, random_events, untrained_run, write_csv

EVENTS = pa.Table.from_pylist(random_events())
RNG = np.random.default_rng(0)


def scored(path, table=EVENTS, outcomes=(), spread=3):
    logits = RNG.normal(0, spread, (len(table), len(outcomes) or 1)).astype(np.float32)
    write_scored(Path(path), table.schema, [(table, probabilities(logits))], "|", outcomes)


def write_output(path):
    """Does what a command does with its --output."""
    check_output(Path(path), {})
    scored(path)


def assert_refused_and_kept(path, match):
    before = path.resolve().read_bytes()
    with pytest.raises(UserError, match=match):
        write_output(path)
    assert path.resolve().read_bytes() == before


def log_digest(config):
    data = DataSettings.of(config.data)
    return content_digest(find_files(data), data)


def assert_log_is_as_trained_on(workdir):
    run = StoredRun(Path(workdir))
    assert log_digest(run.config) == run.stamp.data


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    """Runs with relative paths, on logs that are earlier outputs or have their content."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        scored("log.csv")
        scored("items.csv", pa.table({"item_id": ["i1", "i2"]}))
        for part in (Path("parts/a.csv"), Path("days/1/a.csv")):
            part.parent.mkdir(parents=True)
            shutil.copy("log.csv", part)
        Path("runs").mkdir()
        logs = {"file": "log.csv", "folder": "parts", "glob": "days/*/*.csv", "deep": "days/**/a*"}
        for name, log in logs.items():
            untrained_run(log_config(log, {"data.items_path": "items.csv"}), Path("runs", name))
        scored("runs/folder/predictions.parquet")
    return folder


@pytest.fixture
def project(trained_project, tmp_path, monkeypatch):
    folder = shutil.copytree(trained_project, tmp_path / "project")
    monkeypatch.chdir(folder)
    Path("link.csv").symlink_to("log.csv")
    Path("hard.csv").hardlink_to("log.csv")
    Path("door").symlink_to("runs/file/store")
    return folder


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    "output", ["log.csv", "items.csv", "link.csv", "hard.csv", "absent/../log.csv", "parts/a.csv"]
)
def test_training_data_is_kept(project, monkeypatch, output, elsewhere):
    """The check is told of no run, so this also holds for an update and for a moved run."""
    monkeypatch.chdir(project / "runs/deep" if elsewhere else project)
    assert_refused_and_kept(project / output, "not an earlier output")


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    "output",
    [
        "runs/file/store/item.parquet",
        "runs/file/ranking.parquet",
        "runs/file/weights/new.csv",
        "door/new.parquet",
        "runs/folder/predictions.parquet",
    ],
)
def test_the_files_of_runs_are_kept(project, monkeypatch, output, elsewhere):
    monkeypatch.chdir(project / "runs/deep" if elsewhere else project)
    with pytest.raises(UserError, match="would overwrite or add to"):
        check_output(project / output, {})


@pytest.mark.parametrize(
    ("run", "output"),
    [
        ("file", "runs/file/top.csv"),
        ("file", "other/log.csv"),
        ("folder", "parts/top.csv"),
        ("folder", "parts/k=5.csv"),
        ("folder", "parts/new/top.parquet"),
        ("folder", "parts/_scores/top.csv"),
        ("glob", "days/top.csv"),
        ("glob", "days/1/top.parquet"),
        ("glob", "days/2/top.csv"),
        ("deep", "days/1/top.csv"),
        ("deep", "days/2/3/all.csv"),
    ],
)
def test_an_output_is_written_and_replaced_and_joins_no_log(project, run, output):
    write_output(output)
    first = Path(output).read_bytes()
    write_output(output)
    assert Path(output).read_bytes() not in (first, b"")
    assert_log_is_as_trained_on(project / "runs" / run)


def test_a_folder_that_has_grown_is_read_without_its_output(project):
    added = write_csv(project / "parts/b.csv", random_events(5))
    write_output("parts/top.csv")
    assert find_training_table("parts", "data.path").paths == (project / "parts/a.csv", added)


def test_an_output_joins_no_split_of_a_layout(tmp_path):
    for split in ("train", "test"):
        write_csv(tmp_path / f"{split}.csv", random_events())
    config = log_config(tmp_path, {"data.layout": "split_files"})
    before = log_digest(config)
    write_output(tmp_path / "test_scored.csv")
    assert log_digest(config) == before


def test_a_changed_output_is_neither_replaced_nor_read_as_part_of_a_log(project):
    path = project / "parts/top.csv"
    write_output(path)
    write_csv(path, random_events(5))
    assert_refused_and_kept(path, "has changed since")
    with pytest.raises(UserError, match=r"delete its record .*\.top\.csv\.bst_jax"):
        find_training_table("parts", "data.path")
    (project / "parts/.top.csv.bst_jax").unlink()
    assert path in find_training_table("parts", "data.path").paths


def test_an_output_that_another_command_reads_is_still_replaced(project):
    write_output("scored.csv")
    assert len(load_run("runs/file").score("scored.csv")) == len(EVENTS)
    write_output("scored.csv")


@pytest.mark.parametrize("had_output", [False, True])
@pytest.mark.parametrize("renames", [0, 1])
def test_a_command_is_repeated_after_a_kill(tmp_path, monkeypatch, renames, had_output):
    """A copy of the folder before one of the two renames is what a kill would leave there."""
    (tmp_path / "live").mkdir()
    write_csv(tmp_path / "live/a.csv", random_events())
    if had_output:
        write_output(tmp_path / "live/top.csv")
    rename = Path.replace
    snapshots = []

    def copy_and_rename(source, target):
        snapshots.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(snapshots))))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_rename)
        write_output(tmp_path / "live/top.csv")
    assert len(snapshots) == 2
    killed = snapshots[renames]
    assert find_training_table(str(killed), "data.path").paths == (killed / "a.csv",)
    write_output(killed / "top.csv")


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_only_an_earlier_output_is_replaced(tmp_path, name):
    path, odd = tmp_path / name, EVENTS.append_column("note", [["a\nb"] * len(EVENTS)])
    path.touch()
    for table, outcomes, spread in ((odd, (), 20), (odd[:0], (), 1), (odd[:1], ("a", "b"), 1)):
        check_output(path, {})
        scored(path, table, outcomes, spread)
    check_output(path, {})

    draws = RNG.random(len(EVENTS))
    columns = (draws, draws.round(1), draws.round(), np.float32(draws), [None] * len(draws))
    for log in (EVENTS, *(EVENTS.append_column("score", [own]) for own in columns)):
        if name == "out.parquet":
            pq.write_table(log, path)
        else:
            options = pyarrow.csv.WriteOptions(delimiter="," if name == "out.csv" else "\t")
            pyarrow.csv.write_csv(log, path, options)
        with pytest.raises(UserError, match="not an earlier output"):
            check_output(path, {})
    path.write_bytes(b"\xff\x00 notes")
    with pytest.raises(UserError, match="not an earlier output"):
        check_output(path, {})


def test_a_copy_of_predictions_and_a_list_made_by_hand_are_kept(tmp_path):
    output = tmp_path / "out.parquet"
    scored(output, EVENTS.select(["user_id", "item_id", "timestamp", "label"]))
    check_output(output, {})
    path = shutil.copy(output, tmp_path / "kept.parquet")  # It has the same bytes, but no record.
    picks = [{"user_id": 1, "rank": 1, "item_id": 2, "score": score} for score in (5, 0.9)]
    for own in (path, *(write_csv(tmp_path / f"{n}.csv", [x]) for n, x in enumerate(picks))):
        with pytest.raises(UserError, match="not an earlier output"):
            check_output(own, {})


def test_no_table_that_a_release_stored_is_replaced(stored):
    tables = [path for path in stored.rglob("*") if path.suffix in (".csv", ".parquet")]
    assert len(tables) > 50
    assert stored / "runs_v3/next_item_top.parquet" in tables  # an output without a record
    for path in (path for path in tables if path.parent != stored):
        with pytest.raises(UserError, match="Give another --output"):
            check_output(path, {})


def test_an_export_joins_no_log_and_no_store(project):
    run = project / "runs/folder"
    check_export(run / "exported")
    for output in ("runs/file/store/exported", "runs/file/figures/../store", "absent/../days"):
        with pytest.raises(UserError, match="--output"):
            check_export(project / output)
    for name, folder in (("folder", Path("parts/exported")), ("glob", Path("days/exported"))):
        folder.mkdir()
        mark_export(folder)
        table = write_csv(folder / "item.csv", random_events(5))
        assert_log_is_as_trained_on(project / "runs" / name)
        assert_refused_and_kept(table, "not an earlier output")


def test_the_export_command_marks_its_folder(project):
    write_jax(open_run(project / "runs/folder"), project / "parts/exported")
    assert list(project.glob("parts/exported/*.parquet"))
    assert_log_is_as_trained_on(project / "runs/folder")


def test_the_commands_leave_the_log_whole(tmp_path):
    log = write_csv(tmp_path / "log.csv", random_events())
    untrained_run(log_config(log), tmp_path / "run")
    before, rows = log.read_bytes(), write_csv(tmp_path / "rows.csv", random_events(3))
    for command in (["bst_jax.recommend"], ["bst_jax.predict", f"--input={rows}"]):
        output = run_command(*command, f"--workdir={tmp_path}/run", f"--output={log}", status=1)
        assert "not an earlier output" in output and log.read_bytes() == before


@pytest.mark.parametrize("separator", [",", "\t"])
def test_no_formula_reaches_a_text_file(tmp_path, separator):
    runs, stays = ["=1+1", "+a", "-2+3", "@a", " =1", "\tx", "\r=1"], ["-3", "+1e-5", "a=b", "-"]
    cells, path = pa.array(runs + stays), tmp_path / ("out.csv" if separator == "," else "out.tsv")
    table = pa.table({"=name": cells, "kind": cells.dictionary_encode()})
    scored(path, table.append_column("n", [[-1] * 11]).append_column("tags", [[["=a", "b"]] * 11]))
    with path.open(newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    expected = [f"'{cell}" for cell in runs] + stays
    assert header[0] == "'=name"
    assert [row[:4] for row in rows] == [[cell, cell, "-1", "'=a|b"] for cell in expected]
    scored(tmp_path / "out.parquet", table)
    assert pq.read_table(tmp_path / "out.parquet")["=name"].to_pylist() == runs + stays


@given(st.lists(st.text("=+-@\t\n 1.ea", min_size=1, max_size=4), min_size=1))
def test_a_column_is_guarded_as_each_of_its_cells(tmp_path_factory, cells):
    scored(path := tmp_path_factory.getbasetemp() / "cells.csv", pa.table({"cell": cells}))
    with path.open(newline="") as file:
        assert [row["cell"] for row in csv.DictReader(file)] == [*map(spreadsheet_cell, cells)]


def test_a_carriage_return_starts_no_row_of_a_sweeps_table():
    assert spreadsheet_cell("a\r=1+1") == "a\n=1+1"


def test_an_output_does_not_join_the_folder_of_clicks(tmp_path):
    events = random_events()
    shown = [{key: value for key, value in e.items() if key != "label"} for e in events]
    clicks = [row for row, event in zip(shown, events, strict=True) if event["label"]]
    (tmp_path / "clicks").mkdir()
    write_csv(tmp_path / "clicks/a.csv", clicks)
    options = {"data.clicks_path": str(tmp_path / "clicks")}
    untrained_run(log_config(write_csv(tmp_path / "shown.csv", shown), options), tmp_path / "run")
    write_output(tmp_path / "clicks/top.csv")
    assert_log_is_as_trained_on(tmp_path / "run")


def test_an_output_that_is_renamed_copied_or_packed_in_a_logs_folder_stays_out_of_it(tmp_path):
    write_csv(tmp_path / "day.csv", random_events())
    config = log_config(tmp_path)
    before = log_digest(config)
    output = tmp_path / "scores.csv"
    write_output(output)
    yesterday = output.rename(tmp_path / "yesterday.csv")
    write_output(output)
    shutil.copy(output, tmp_path / "copy.csv")
    (tmp_path / "packed.csv.gz").write_bytes(gzip.compress(output.read_bytes()))
    assert log_digest(config) == before
    assert_refused_and_kept(yesterday, "earlier output")

    write_csv(tmp_path / "next_day.csv", random_events(seed=1))
    assert log_digest(config) != before
