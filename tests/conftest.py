import gc
import os
import shutil
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

# The tests check behaviour on tiny models, so compiling would take most of their time. These flags
# skip LLVM's optimisations, and choose XLA's older code generator, which is three times as fast.
# Set XLA_FLAGS, even to nothing, to test the code that XLA generates for users.
_OLDER_GENERATOR = (
    "--xla_cpu_use_fusion_emitters=false"
    if version("jaxlib").startswith("0.10.")
    else "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1"
)
_QUICK_COMPILATION = (
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    _OLDER_GENERATOR,
)
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_COMPILATION))
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Or each operation would record its stack.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads spin, on the other worker's core.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each command would compile the package again.
gc.set_threshold(100_000)  # Tracing makes millions of short-lived objects.
if find_spec("hypothesis"):  # Without it, the modules that import it fail, and the others can run.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=25, database=None
    )
    settings.load_profile("seeded")


class _Undrawn:
    """Takes any call of Matplotlib's axes."""

    def __getattr__(self, name):
        return self if name.endswith("axis") else lambda *args, **options: (0, 1)


@pytest.fixture(scope="session", autouse=True)
def shared_caches(tmp_path_factory, pytestconfig):
    """All workers and their subprocesses share one cache of stores and of compiled code.

    The stores are new in each session. The compiled code is kept in pytest's cache between
    sessions, which is safe because JAX finds a program by its content.
    """
    from bst_jax.training.compilation import cache_compilations, reusing_steps

    base = tmp_path_factory.getbasetemp()
    in_worker = hasattr(pytestconfig, "workerinput")  # pytest-xdist sets it, if it is installed.
    cache = (base.parent if in_worker else base) / "cache"
    cache.mkdir(exist_ok=True)
    with suppress(FileExistsError):  # Another worker has made the link.
        (cache / "compiled").symlink_to(pytestconfig.cache.mkdir("compiled"))
    os.environ["BST_JAX_CACHE"] = str(cache)
    cache_compilations(cache / "compiled")
    with reusing_steps():
        yield


@pytest.fixture(scope="module", autouse=True)
def undrawn_figures(request):
    """Drawing takes half of a tiny run. Modules that read reports are marked `figures`."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("figures"):
            patch.setattr("bst_jax.reports.pages.as_svg", lambda axes: "")
            for module in ("run_plots", "verdict_plots"):
                patch.setattr(f"bst_jax.reports.{module}.new_axes", lambda *labels: _Undrawn())
        yield


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """The folders that releases wrote, unpacked. Tests that change one copy it first."""
    folder = tmp_path_factory.mktemp("stored")
    for archive in (Path(__file__).parent / "stored").glob("*.tar.gz"):
        shutil.unpack_archive(archive, folder, filter="data")
    return folder
