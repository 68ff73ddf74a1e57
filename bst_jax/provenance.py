"""A digest of the code that decides a run's scores, so that a sweep can tell old trials."""

from functools import cache
from pathlib import Path

from bst_jax.data.cache import digest
from bst_jax.files import file_digest


@cache
def code_digest() -> str:
    package = Path(__file__).parent
    paths = [p for part in ("model", "data", "training") for p in (package / part).rglob("*.py")]
    return digest([file_digest(path) for path in sorted(paths)])[:12]
