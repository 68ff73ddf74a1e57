"""A run's folder verifies itself, and a finished model stays in service."""

import errno
import re
import shutil

import pytest

from bst_jax import UserError, load_run, train_and_evaluate
from bst_jax.core import files
from bst_jax.runs import publishing
from tests.helpers import (
    all_batches,
    assert_trees_equal,
    log_config,
    random_events,
    stamps,
    store_of,
    write_csv,
)


def zero_the_end(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    path.unlink()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    config = log_config(write_csv(folder / "log.csv", random_events()))
    train_and_evaluate(config, folder / "run")
    return config, folder / "run", ranked(load_run(folder / "run"))


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "run")


def ranked(model):
    return model.rank(["i1", "i2", "i3"], user="u1").to_pylist()


@pytest.mark.parametrize("damage", [zero_the_end, halve, delete])
def test_any_damaged_file_is_refused_by_name(copy, damage):
    for path in [*copy.glob("store/*"), copy / "config.json", copy / "metrics.json"]:
        content = path.read_bytes()
        damage(path)
        if not path.exists() or path.read_bytes() != content:
            with pytest.raises(UserError, match=re.escape(path.name)):
                load_run(copy)
        path.write_bytes(content)


@pytest.mark.parametrize("damage", [zero_the_end, halve, delete])
def test_a_released_store_without_digests_is_checked_too(stored, tmp_path, damage):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    damage(folder / "store/item.npy")
    with pytest.raises(UserError, match=r"store/item.npy"):
        load_run(folder)


@pytest.mark.parametrize("name", ["store/item.npy", "metrics.json", "weights/digests.json"])
def test_the_training_command_repairs_the_folder(original, copy, name):
    halve(copy / name)
    train_and_evaluate(original[0], copy)
    assert ranked(load_run(copy)) == original[2]


@pytest.mark.parametrize("damage", [zero_the_end, halve, delete])
def test_a_damaged_cache_entry_is_rebuilt(original, tmp_path, damage):
    config = log_config(original[0].data.path, {"data.cache_dir": str(tmp_path)})
    expected = all_batches(config)
    damage(store_of(config).folder / "item.npy")
    assert_trees_equal(all_batches(config), expected)


def test_a_loaded_model_does_not_read_its_folder_again(original, copy, stored):
    expected = load_run(copy).explain("i1", user="u1").table
    model = load_run(copy)
    shutil.rmtree(copy)
    shutil.copytree(stored / "run_v1", copy)
    assert ranked(model) == original[2]
    assert model.explain("i1", user="u1").table == expected


def test_a_failed_attempt_to_train_longer_leaves_the_model_in_service(original, copy, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    longer = log_config(original[0].data.path, {"train.num_epochs": 2})
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_store", full_disk)
        with pytest.raises(OSError, match=f"No space left.*{re.escape(str(copy))}"):
            train_and_evaluate(longer, copy)
    model = load_run(copy)
    assert (ranked(model), model.config.train.num_epochs) == (original[2], 1)
    assert train_and_evaluate(longer, copy)["steps"] == 20


def test_a_finished_run_is_printed_without_writing(original, copy):
    (copy / ".lock").unlink(missing_ok=True)
    before = stamps(copy), copy.stat().st_mtime_ns
    assert train_and_evaluate(original[0], copy) == files.read_json(copy / "metrics.json")
    assert (stamps(copy), copy.stat().st_mtime_ns) == before


def test_a_backslash_in_the_folder_is_refused_at_the_start(original, tmp_path):
    with pytest.raises(UserError, match="backslash"):
        train_and_evaluate(original[0], tmp_path / "runs\\mine")
    assert not list(tmp_path.iterdir())


def test_a_changed_config_is_refused(copy):
    config = files.read_json(copy / "config.json")
    config["data"]["max_history"] -= 1
    files.write_json(copy / "config.json", config)
    with pytest.raises(UserError, match=r"config.json is not the config"):
        load_run(copy)


def test_lost_results_are_named_and_can_be_written_again(original, copy, caplog):
    halve(copy / "predictions.parquet"), delete(copy / "report.html")
    train_and_evaluate(original[0], copy)
    assert re.search(r"report.html.*predictions.parquet.*delete metrics.json", caplog.text)
    delete(copy / "metrics.json")
    train_and_evaluate(original[0], copy)
    whole = (original[1] / "predictions.parquet").read_bytes()
    assert (copy / "predictions.parquet").read_bytes() == whole and (copy / "report.html").exists()


def test_a_folder_may_be_given_by_a_path_that_steps_back(original, tmp_path):
    (tmp_path / "beside").mkdir()
    folder = tmp_path / "beside/../run"
    train_and_evaluate(original[0], folder)
    assert len(load_run(folder).rank(["i1", "i2"], user="u1")) == 2
