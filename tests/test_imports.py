"""Imports point one way, and the model knows no file and no config."""

import re

from tests.helpers import ROOT

ORDER = """errors console batch settings files model config analysis data training staging
    run_folder build provenance scoring ranking evaluation diagnostics held_out earlier_model refit
    run serving sweeps cli main sweep compare predict recommend export __init__""".split()  # noqa: SIM905


def test_a_module_imports_only_from_earlier_ones():
    for path in (ROOT / "bst_jax").rglob("*.py"):
        own = path.relative_to(ROOT / "bst_jax").parts[0].removesuffix(".py")
        found = re.findall(r"from bst_jax(?:\.(\w+)| import ([\w, ]+))", path.read_text())
        used = {name.strip() for dotted, listed in found for name in (dotted or listed).split(",")}
        allowed = (
            {"errors", "batch", "model"} if own == "model" else set(ORDER[: ORDER.index(own) + 1])
        )
        assert used <= allowed, path


def test_the_parts_see_no_config():
    for part in ("model", "analysis", "data", "training"):
        for path in (ROOT / "bst_jax" / part).rglob("*.py"):
            assert "ml_collections" not in path.read_text(), path
