"""These functions run another commit's code beside this checkout's, so that both can be timed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]  # the folder of this checkout


def run_python(checkout: Path, cache: Path, *arguments: object) -> str:
    """Runs Python on a checkout's code and returns its output. A failure ends this command."""
    environment = os.environ | {"BST_JAX_CACHE": str(cache), "PYTHONPATH": str(checkout)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


def unpack_commit(commit: str, folder: Path) -> Path:
    """Copies a commit's files into a new subfolder of `folder`, and returns that."""
    archive = folder / "earlier.tar"
    checkout = folder / "earlier"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, checkout, filter="data")
    return checkout
