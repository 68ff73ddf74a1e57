import numpy as np
import pytest

from bst_jax.service import live, warm_up
from tests.service.states import CASE


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    return CASE.write_run(tmp_path_factory.mktemp("runs") / "first")


@pytest.fixture
def no_warm_up_and_no_timed_snapshots(monkeypatch):
    for name in ("compile_requests", "compile_learning", "fill_caches"):
        monkeypatch.setattr(warm_up, name, lambda *arguments, **options: None)
    monkeypatch.setattr(live, "MAX_RESTART_SECONDS", np.inf)
