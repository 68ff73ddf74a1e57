import re

import pytest

from tests.commands import finish, run_command, start
from tests.helpers import TINY_SHOP, as_flags, random_events, shop_config, store_of, write_csv


def test_the_base_config_runs_from_an_empty_folder(tmp_path):
    store_of(shop_config())  # So that the output does not depend on whether the log is cached.
    # Unlike the other tests, this one compiles with XLA's defaults, as users do.
    output = finish(start("bst_jax.main", *as_flags(TINY_SHOP), cwd=tmp_path, XLA_FLAGS=""))
    (workdir,) = (tmp_path / "runs").glob("base-*")
    assert f"runs/{workdir.name}/report.html" in output
    assert "Best possible AUC" in output
    assert "Best possible AUC" in (workdir / "report.html").read_text()
    assert "%|" not in output.replace(" ", "")
    assert len(output.splitlines()) < 15


def test_a_dry_run_describes_the_log_and_trains_nothing(tmp_path):
    events = [e | {"bought": e["label"]} for e in random_events()]
    log = write_csv(tmp_path / "log.csv", [*events, events[0] | {"item_id": ""}])
    flags = as_flags({"data.path": log, "data.features.context": "bought"})
    (tmp_path / "flags").write_text("\n".join(["--config=log.py", *flags]))
    output = run_command("bst_jax.main", "--flagfile=flags", "--dry_run", cwd=tmp_path)
    assert re.search(r"train +320 .* 2023-11-14 22:13:20", output)
    assert re.search(r"category +category +categorical +5 +0.0%", output)
    assert re.search(r"no item +1", output)
    assert "'bought' alone predicts the label" in output
    assert set(tmp_path.iterdir()) == {log, tmp_path / "flags"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=configs/log.py", "--config.data.path", "gone.csv"], "gone.csv does not exist"),
    ],
)
def test_bad_input_ends_with_a_short_message(tmp_path, arguments, message):
    output = run_command("bst_jax.main", *arguments, cwd=tmp_path, status=1)
    assert message in output
    assert len(output.splitlines()) <= 2
    assert not list(tmp_path.iterdir())
