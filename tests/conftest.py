import os

import pytest
from hypothesis import settings

# The tests check behaviour on tiny models, so compiling takes most of their time.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BST_JAX_CACHE"] = str(tmp_path_factory.mktemp("cache"))
