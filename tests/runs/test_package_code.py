"""After an edit of the package's own code, no folder answers with the earlier code's results."""

import importlib.util
import inspect
import shutil
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

from bst_jax import InputWarning, UserError, load_run, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.model.encoders import ENCODERS
from bst_jax.runs import provenance
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps.runner import run_shard
from bst_jax.sweeps.shards import Shard
from tests.commands import finish, start
from tests.helpers import PLAIN_SHOP, ROOT, as_flags, log_config, random_events, stamps

OPTIONS = PLAIN_SHOP | {"seeds": "0"}


@pytest.fixture(scope="module")
def original_sweep(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    (setting,) = run_shard(load_experiment("seeds", OPTIONS), workdir, Shard())
    assert setting.finished
    return workdir


@pytest.fixture
def sweep(original_sweep, tmp_path):
    """A copy of a sweep with one finished trial."""
    return shutil.copytree(original_sweep, tmp_path / "sweep")


@pytest.fixture
def trial(sweep):
    (folder,) = (sweep / "trials").iterdir()
    return folder


def pretend_other_code(folder, subpackage):
    """Makes the run's record say that this subpackage was another when the run was trained."""
    stamp = StoredRun(folder).stamp
    replace(stamp, package_code=stamp.package_code | {subpackage: "other"}).write(folder)


def test_a_sweep_from_a_checkout_with_an_edited_model_is_refused(sweep, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("bst_jax", "configs"):
        shutil.copytree(ROOT / name, checkout / name)
    model_file = checkout / Path(inspect.getfile(ENCODERS["bst"])).relative_to(ROOT)
    model_file.write_text(model_file.read_text() + "\nTEMPERATURE = 2.0\n")

    before = stamps(sweep)
    flags = [f"--config={ROOT}/experiments/seeds.py", f"--workdir={sweep}", *as_flags(OPTIONS)]
    output = finish(start("bst_jax.sweep", *flags, cwd=checkout), status=1)
    assert "1 of the 1 existing trials were trained: bst_jax/model. Give another" in output
    assert stamps(sweep) == before


@pytest.mark.parametrize("subpackage", ["bst_jax/model", "bst_jax/data", "bst_jax/evaluation"])
@pytest.mark.parametrize("has_finished", [True, False])
def test_neither_results_nor_checkpoints_of_other_code_are_used(
    sweep, trial, subpackage, has_finished
):
    pretend_other_code(trial, subpackage)
    if not has_finished:
        (trial / "metrics.json").unlink()
        (trial / "validations.json").unlink()

    before = stamps(sweep)
    message = f"The code has changed .*: {subpackage}. Give another --workdir"
    with pytest.raises(UserError, match=message):
        train_and_evaluate(StoredRun(trial).config, trial)
    with pytest.raises(UserError, match=message):
        run_shard(load_experiment("seeds", OPTIONS), sweep, Shard())
    assert stamps(sweep) == before


def test_loading_warns_only_of_a_checkouts_edited_model(trial, monkeypatch):
    def load_without_a_warning():
        with warnings.catch_warnings():
            warnings.simplefilter("error", InputWarning)
            load_run(trial)

    pretend_other_code(trial, "bst_jax/training")
    load_without_a_warning()
    pretend_other_code(trial, "bst_jax/model")
    with pytest.warns(InputWarning, match="code has changed.*bst_jax/model"):
        load_run(trial)
    monkeypatch.setattr(provenance, "_IS_CHECKOUT", False)
    load_without_a_warning()


def test_an_edit_counts_once_the_module_is_reloaded(monkeypatch):
    """Until then, the process runs the code that it imported."""
    before = provenance.package_code_record()
    sources = {name: dict(files) for name, files in provenance._sources.items()}
    monkeypatch.setattr(provenance, "_sources", sources)
    monkeypatch.setattr(provenance, "file_digest", lambda path: "edited")
    assert provenance.package_code_record() == before

    module = inspect.getmodule(ENCODERS["bst"])
    # A reload gives the module a new spec. A real one would replace the classes under other tests.
    renewed = importlib.util.spec_from_file_location(module.__name__, module.__file__)
    monkeypatch.setattr(module, "__spec__", renewed)
    after = provenance.package_code_record()
    assert [name for name in before if before[name] != after[name]] == ["bst_jax/model"]


def test_an_update_warns_if_the_model_was_edited_since_its_parent(tmp_path, caplog):
    events = sorted(random_events(), key=lambda event: event["timestamp"])
    train_and_evaluate(log_config(""), tmp_path / "first", events=events[:200])
    update = log_config("", {"train.init_from": str(tmp_path / "first")})
    train_and_evaluate(update, tmp_path / "unedited", events=events)
    assert "code has changed" not in caplog.text

    pretend_other_code(tmp_path / "first", "bst_jax/model")
    train_and_evaluate(update, tmp_path / "edited", events=events)
    assert "code has changed" in (tmp_path / "edited/report.html").read_text()
