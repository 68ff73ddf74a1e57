"""Imports point one way, and the layers around the families know none of them."""

import ast
import re
import subprocess
import sys
import tomllib

import pytest

from tests.helpers import PLAIN_SHOP, ROOT, shop_config, untrained_run

PACKAGE = ROOT / "bst_jax"
ORDER = """core settings model data evaluation training scoring second_stage config families
    learning reports runs serving service exporting sweeps cli
    main sweep compare predict recommend similar export serve journal __init__""".split()  # noqa: SIM905
FAMILY_CODE = r"bst_jax\.(families|model)\.(click|timeline|next_item)\b|.*\.batches\.window"


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_module_imports_only_from_earlier_layers():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports_of(path) if name.startswith("bst_jax.")}
        allowed = {"core", "model"} if own == "model" else set(ORDER[: ORDER.index(own) + 1])
        assert used <= allowed, path


@pytest.mark.parametrize("layer", ["model", "data", "evaluation", "training"])
def test_the_lower_layers_see_no_config(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert not any(name.startswith("ml_collections") for name in imports_of(path)), path


@pytest.mark.parametrize(
    "layer", ["evaluation", "training", "learning", "runs", "serving", "exporting", "sweeps"]
)
def test_a_layer_knows_no_family(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        assert not [name for name in imports_of(path) if re.match(FAMILY_CODE, name)], path
        told_apart = r"[\"'](timeline|next_item|click)[\"']|Traits|\w+Family\b|model\.name (==|in)"
        assert path.name == "migrations.py" or not re.search(told_apart, path.read_text()), path


def test_only_the_migrations_know_a_format_version():
    asks = re.compile(r'\["format_version"\]|\bversion [<>=]')
    knowing = {p.relative_to(PACKAGE) for p in PACKAGE.rglob("*.py") if asks.search(p.read_text())}
    assert {path.as_posix() for path in knowing} == {
        "runs/migrations.py",
        "sweeps/folder.py",
        "service/state.py",
    }


def test_an_installation_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in PACKAGE.rglob("*.py")}
    assert found <= set(listed)


def test_ranking_imports_no_library_that_only_training_needs(tmp_path):
    folder = tmp_path / "run"
    untrained_run(shop_config(PLAIN_SHOP), folder)
    script = (
        f"import sys, bst_jax; bst_jax.load_run({str(folder)!r}).rank([1, 2], user=1);"
        "print(*sys.modules)"
    )
    command = [sys.executable, "-c", script]
    imported = set(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert "flax" in imported
    slow = {"matplotlib", "orbax.checkpoint", "tensorboardX", "scipy.special", "scipy.sparse"}
    assert not slow & imported
