"""An output destroys nothing but an earlier output, and holds no formula."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import UserError
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.reports.text_tables import spreadsheet_cell
from bst_jax.serving.destination import check_export, check_output
from bst_jax.serving.output import write_scored
from tests.helpers import finish, log_config, random_events, start, untrained_run, write_csv

EVENTS = pa.Table.from_pylist(random_events())
RNG = np.random.default_rng(0)


def scored(path, table=EVENTS, outcomes=(), spread=3):
    logits = RNG.normal(0, spread, (len(table), len(outcomes) or 1)).astype(np.float32)
    write_scored(Path(path), table.schema, [(table, probabilities(logits))], "|", outcomes)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Runs with relative paths, on logs that are themselves earlier outputs."""
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name in ("log.csv", "parts/a.csv", "days/1/a.csv"):
            scored(name)
        scored("items.csv", pa.table({"item_id": ["i1", "i2"]}))
        Path("runs").mkdir()
        logs = {"file": "log.csv", "folder": "parts", "glob": "days/*/*.csv", "deep": "days/**/a*"}
        for name, log in logs.items():
            untrained_run(log_config(log, {"data.items_path": "items.csv"}), Path("runs", name))
        stated = shutil.copytree(Path("runs/folder"), Path("runs/update")) / "config.json"
        stated.write_text(stated.read_text().replace('"init_from": ""', '"init_from": "runs/file"'))
        scored("runs/folder/predictions.parquet")
        Path("link.csv").symlink_to("log.csv")
        Path("hard.csv").hardlink_to("log.csv")
        Path("door").symlink_to("runs/file/store")
    return folder


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize(
    ("run", "output"),
    [
        *[("file", name) for name in ("log.csv", "items.csv", "link.csv", "hard.csv")],
        ("file", "absent/../log.csv"),
        ("file", "runs/file/store/item.parquet"),
        ("file", "runs/file/ranking.parquet"),
        ("file", "runs/file/weights/new.csv"),
        ("file", "door/new.parquet"),
        ("file", "runs/folder/predictions.parquet"),
        ("folder", "parts/a.csv"),
        ("folder", "parts/new/top.parquet"),
        ("glob", "days/2/top.csv"),
        ("deep", "days/2/3/all.csv"),
        ("update", "log.csv"),
    ],
)
def test_the_data_and_the_files_of_runs_are_kept(project, monkeypatch, run, output, elsewhere):
    monkeypatch.chdir(project / "runs/deep" if elsewhere else project)
    with pytest.raises(UserError, match="would overwrite or add to"):
        check_output(project / output, [project / "runs" / run], {})


def test_a_folder_that_has_grown_is_still_the_log(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    write_csv(copy / "parts/b.csv", random_events(5))
    with pytest.raises(UserError, match=r"data\.path=parts"):
        check_output(copy / "parts/top.csv", [copy / "runs/folder"], {})


def test_a_moved_run_still_knows_its_log(project, tmp_path):
    moved = shutil.copytree(project / "runs/file", tmp_path / "moved")
    with pytest.raises(UserError, match=r"data\.path=log\.csv"):
        check_output(project / "log.csv", [moved], {})


@pytest.mark.parametrize(
    ("run", "output"),
    [
        ("file", "runs/file/top.csv"),
        ("file", "other/log.csv"),
        ("folder", "parts/_scores/top.csv"),
        ("glob", "days/top.csv"),
        ("glob", "days/1/top.parquet"),
        ("deep", "days/1/top.csv"),
    ],
)
def test_an_output_is_written_and_then_replaced(project, monkeypatch, run, output):
    monkeypatch.chdir(project)
    for _ in range(2):
        check_output(Path(output), [Path("runs", run)], {})
        scored(output)
    assert Path(output).stat().st_size
    Path(output).unlink()


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_only_an_earlier_output_is_replaced(tmp_path, name):
    path, odd = tmp_path / name, EVENTS.append_column("note", [["a\nb"] * len(EVENTS)])
    path.touch()
    for table, outcomes, spread in ((odd, (), 20), (odd[:0], (), 1), (odd[:1], ("a", "b"), 1)):
        check_output(path, [], {})
        scored(path, table, outcomes, spread)
    check_output(path, [], {})

    draws = RNG.random(len(EVENTS))
    columns = (draws, draws.round(1), draws.round(), np.float32(draws), [None] * len(draws))
    for log in (EVENTS, *(EVENTS.append_column("score", [own]) for own in columns)):
        if name == "out.parquet":
            pq.write_table(log, path)
        else:
            options = pyarrow.csv.WriteOptions(delimiter="," if name == "out.csv" else "\t")
            pyarrow.csv.write_csv(log, path, options)
        with pytest.raises(UserError, match="no earlier output"):
            check_output(path, [], {})
    path.write_bytes(b"\xff\x00 notes")
    with pytest.raises(UserError, match="no earlier output"):
        check_output(path, [], {})


def test_a_copy_of_predictions_and_a_list_made_by_hand_are_kept(tmp_path):
    path = tmp_path / "kept.parquet"
    scored(path, EVENTS.select(["user_id", "item_id", "timestamp", "label"]))
    check_output(path, [], {})
    pq.write_table(pq.read_table(path).replace_schema_metadata(), path)
    picks = [{"user_id": 1, "rank": 1, "item_id": 2, "score": score} for score in (5, 0.9)]
    for own in (path, *(write_csv(tmp_path / f"{n}.csv", [x]) for n, x in enumerate(picks))):
        with pytest.raises(UserError, match="no earlier output"):
            check_output(own, [], {})


def test_no_table_that_a_release_stored_is_replaced(stored):
    tables = [path for path in stored.rglob("*") if path.suffix in (".csv", ".parquet")]
    assert len(tables) > 50
    recommended = stored / "runs_v3/next_item_top.parquet"  # This one is an earlier output.
    check_output(recommended, [], {})
    tables.remove(recommended)
    for path in (path for path in tables if path.parent != stored):
        with pytest.raises(UserError, match="Give another --output"):
            check_output(path, [], {})


def test_an_export_joins_no_log_and_no_store(project):
    run = project / "runs/folder"
    check_export(run / "exported", run)
    for output in ("parts/exported", "runs/file/store/exported", "absent/../days"):
        with pytest.raises(UserError, match="--output"):
            check_export(project / output, run)


def test_the_commands_leave_the_log_whole(tmp_path):
    log = write_csv(tmp_path / "log.csv", random_events())
    untrained_run(log_config(log), tmp_path / "run")
    before, rows = log.read_bytes(), write_csv(tmp_path / "rows.csv", random_events(3))
    for command in (["bst_jax.recommend"], ["bst_jax.predict", f"--input={rows}"]):
        output = finish(start(*command, f"--workdir={tmp_path}/run", f"--output={log}"), 1)
        assert "was trained on" in output and log.read_bytes() == before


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
    with pytest.raises(UserError, match=r"add to data\.clicks_path"):
        check_output(tmp_path / "clicks/top.csv", [tmp_path / "run"], {})
