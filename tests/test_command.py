import pytest

from tests.helpers import TINY_SHOP, as_flags, finish, start


def test_the_base_config_runs_from_an_empty_folder(tmp_path):
    output = finish(start("bst_jax.main", *as_flags(TINY_SHOP), cwd=tmp_path))
    (workdir,) = (tmp_path / "runs").glob("base-*")
    assert f"runs/{workdir.name}/report.html" in output
    assert "Best possible AUC" in output
    assert "Best possible AUC" in (workdir / "report.html").read_text()
    assert "%|" not in output.replace(" ", "")
    assert len(output.splitlines()) < 15


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=configs/log.py", "--config.data.path", "gone.csv"], "gone.csv does not exist"),
        (["--confg=x"], "Unknown command line flag 'confg'"),
    ],
)
def test_bad_input_ends_with_a_short_message(tmp_path, arguments, message):
    output = finish(start("bst_jax.main", *arguments, cwd=tmp_path), status=1)
    assert message in output
    assert len(output.splitlines()) <= 2
    assert not list(tmp_path.iterdir())
