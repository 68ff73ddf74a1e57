"""Systems that lack what Linux on a local disk has."""

import errno
import fcntl
import os

import pytest

from bst_jax import UserError
from bst_jax.config.experiments import load_experiment
from bst_jax.data.cache import folder_built_once
from bst_jax.runs import staging
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.runner import run_shard
from bst_jax.sweeps.shards import Shard
from tests.commands import finish, start
from tests.helpers import PLAIN_SHOP, as_flags

AS_ON_WINDOWS = """import os, runpy, sys
import asyncio, psutil  # Their Unix halves need what goes below.
sys.modules["resource"] = None
del os.sysconf
runpy.run_module("bst_jax.main", run_name="__main__")
"""


def test_a_run_needs_neither_resource_nor_sysconf(tmp_path):
    (tmp_path / "as_on_windows.py").write_text(AS_ON_WINDOWS)
    flags = ["--config=configs/base.py", "--workdir=run", *as_flags(PLAIN_SHOP)]
    finish(start("as_on_windows", *flags, cwd=tmp_path))
    assert (tmp_path / "run/metrics.json").exists()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_refused_at_once(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    experiment = load_experiment("seeds", PLAIN_SHOP)
    plan(experiment, tmp_path / "sweep")  # The simulated log is now in the cache.
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", flock)
        with pytest.raises(UserError, match=r"no flock.*--workdir"), staging.locked(tmp_path):
            pass
        with pytest.raises(UserError, match=r"no flock.*--workdir"):
            run_shard(experiment, tmp_path / "sweep", Shard())
        with pytest.raises(UserError, match=r"no flock.*data.cache_dir"):
            folder_built_once(tmp_path / "built", lambda _: None)
    with staging.locked(tmp_path), pytest.raises(staging.FolderInUse), staging.locked(tmp_path):
        pass
