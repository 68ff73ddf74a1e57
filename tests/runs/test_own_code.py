"""A change to the user's code or text encoder is noticed, and nothing else is taken for one."""

import importlib
import shutil
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from bst_jax import UserError, load_config, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import write_json
from bst_jax.data.features import declared_features
from bst_jax.data.store import vectors
from bst_jax.runs.provenance import changed_code, custom_code_record
from bst_jax.runs.stored import Stamp, StoredRun
from bst_jax.sweeps import runner
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.shards import Shard
from tests.helpers import TINY_SHOP, settings_of, untrained_run

SOURCES = {
    "lab_x/__init__.py": "import json, numpy\nimport bst_jax.model\n",
    "lab_x/encoder.py": "from . import near\nfrom .parts.deep import f\nimport helper_x as h\n"
    "def late():\n    from lazy_x import g\n    importlib.import_module('named_x')\n",
    "lab_x/near.py": "raise AssertionError('imported')\n",
    "lab_x/parts/deep.py": "from ..shared import *\ndef f(): ...\n",
    "lab_x/shared.py": "import lab_x.encoder\n",
    "lab_x/unused.py": "",
    "helper_x.py": "def squash(x):\n    return 3 * x\n",
    "lazy_x.py": "not Python at all",
    "named_x.py": "n = 1\n",
    "loss_x.py": "import helper_x, absent_x\n",
}
KEYS = {"model.name": "lab_x.encoder:E", "train.loss": "loss_x:f"}
CONFIG = load_config("base.py", KEYS | {"train.optimizer": "optax.contrib:muon"})


@pytest.fixture
def code(tmp_path, monkeypatch):
    """A folder of modules on the path. `tmp_path` is a run that was trained with them."""
    for name, source in SOURCES.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "code")
    Stamp("a log", 0, custom_code_record(CONFIG)).write(tmp_path)
    yield tmp_path / "code"
    sys.modules.pop("helper_x", None)


@pytest.mark.parametrize("file", SOURCES)
def test_an_edit_of_any_module_in_use_is_named(code, file):
    (code / file).write_text(SOURCES[file] + "\nedited = True\n")
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    trained, scored = (
        changed_code(StoredRun(code.parent), CONFIG, training=t) for t in (True, False)
    )
    assert trained == ([] if module == "lab_x.unused" else [module])
    assert scored == ([] if module == "loss_x" else trained)


def test_the_record_holds_no_library_and_is_the_same_on_every_python(code):
    record = custom_code_record(CONFIG)
    assert len(record) == len(SOURCES) - 1 and record["helper_x"] == "a9f4b317fbcde54f10cb"
    assert custom_code_record(load_config("base.py")) == {}


def test_comments_layout_and_the_folder_do_not_count(code, monkeypatch):
    moved = shutil.move(code, code.with_name("site-packages"))
    monkeypatch.syspath_prepend(moved)
    (moved / "lab_x/shared.py").write_bytes(b'"""Doc."""\r\n\r\nimport   lab_x.encoder  # why\r\n')
    (moved / "loss_x.py").unlink()
    assert "lab_x.shared" in custom_code_record(CONFIG)
    assert changed_code(StoredRun(code.parent), CONFIG, training=False) == []


def test_a_run_without_a_record_passes(code):
    Stamp("a log", 0).write(code.parent)
    assert changed_code(StoredRun(code.parent), CONFIG, training=True) == []


def test_an_imported_module_changes_when_it_is_reloaded(code):
    helper, before = importlib.import_module("helper_x"), custom_code_record(CONFIG)
    (code / "helper_x.py").write_text("def squash(x):\n    return -30 * x\n")
    assert custom_code_record(CONFIG) == before
    importlib.reload(helper)
    assert changed_code(StoredRun(code.parent), CONFIG, training=False) == ["helper_x"]


SCRIPT = """import flax.linen as nn
from helper_x import squash
GAIN, EPOCHS = 2, 5
def scaled_by(factors):
    def scaled(x):
        return factors["x"] * GAIN * squash(x)
    return scaled
scaled = scaled_by({"x": 4})
class Mine(nn.Module):
    width: int = 7
    @nn.compact
    def __call__(self, tokens, train):
        return scaled(tokens.values_BTD[:, -1])
"""


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        *[("2, 5", "3, 5", True), ("GAIN *", "GAIN +", True), ("= 7", "= 8", True)],
        ("4", "9", True),
        *[("-1", "0", True), ("2, 5", "2, 6", False), ("class", "# A note.\nclass", False)],
    ],
)
def test_of_a_script_or_notebook_only_what_the_model_uses_counts(
    code, monkeypatch, old, new, counts
):
    def record(name, source):
        (code / name).write_text(source)
        monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
        exec(compile(source, code / name, "exec"), vars(main))
        return custom_code_record(load_config("base.py", {"model.name": "__main__:Mine"}))

    before, after = record("first.py", SCRIPT), record("second.py", SCRIPT.replace(old, new))
    assert [*before] == ["__main__:Mine", "helper_x"] and (before != after) == counts


def test_a_sweep_refuses_trials_of_other_code_until_they_are_deleted(code, monkeypatch):
    experiment = load_experiment("seeds", TINY_SHOP | KEYS | {"seeds": "0,1"})
    workdir = code.parent / "sweep"
    (setting,) = plan(experiment, workdir)
    for trial in setting.trials:
        trial.folder.mkdir(parents=True)
        write_json(trial.folder / "config.json", trial.config.to_dict())
        write_json(trial.folder / "metrics.json", {})
        Stamp("a log", 0, custom_code_record(trial.config)).write(trial.folder)
    monkeypatch.setattr(runner, "work", lambda *arguments: None)
    assert runner.run_shard(experiment, workdir, Shard())[0].finished
    (code / "helper_x.py").write_text("def squash(x):\n    return -30 * x\n")
    with pytest.raises(UserError, match=r"2 of the 2 existing trials .*: helper_x\.") as refusal:
        runner.run_shard(experiment, workdir, Shard())
    for folder in str(refusal.value).split("\n  ")[1:]:
        shutil.rmtree(folder)
    assert not any(t.finished for t in runner.run_shard(experiment, workdir, Shard())[0].trials)


def test_text_vectors_come_from_the_encoders_folder_as_it_is_now(tmp_path, monkeypatch):
    weights, loads = tmp_path / "encoder/1_Dense/weights", []

    def load(name):
        loads.append(value := float(weights.read_text()))
        return SimpleNamespace(encode=lambda texts: [[value]] * len(texts))

    library = SimpleNamespace(SentenceTransformer=load)
    monkeypatch.setitem(sys.modules, "sentence_transformers", library)
    keys = {"data.features.item": "title:text", "data.cache_dir": str(tmp_path / "cache")}
    config = load_config("log.py", keys | {"data.features.text_encoder": f"{tmp_path}/encoder"})
    data = settings_of(config)
    (feature,) = declared_features(data)
    weights.parent.mkdir(parents=True)
    weights.write_text("1")
    Stamp("a log", 0, custom_code_record(config)).write(tmp_path)
    for value in (1, 22, 1):
        weights.write_text(str(value))
        for encode in (vectors.cached_vectors, vectors.raw_vectors):
            np.testing.assert_array_equal(encode(["a"], feature, data), [[value]])
        changed = changed_code(StoredRun(tmp_path), config, training=False)
        assert changed == ([] if value == 1 else ["data.features.text_encoder"])
    assert loads == [1, 22]
    vectors._encoder.cache_clear()


def test_the_training_command_refuses_a_folder_of_other_code(tmp_path, monkeypatch):
    module = tmp_path / "loss_y.py"
    module.write_text("def square(logits, labels):\n    return (logits - labels) ** 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    config = load_config("base.py", TINY_SHOP | {"train.loss": "loss_y:square"})
    untrained_run(config, tmp_path / "run")
    module.write_text(module.read_text().replace("** 2", "** 4"))
    with pytest.raises(UserError, match=r"The code has changed .*: loss_y"):
        train_and_evaluate(config, tmp_path / "run")
