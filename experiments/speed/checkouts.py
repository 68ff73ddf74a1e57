"""This module finds this checkout, and unpacks another commit's code to be timed beside it."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]  # the folder of this checkout


def unpack_commit(commit: str, folder: Path) -> Path:
    """Copies a commit's files into a new subfolder of `folder`, and returns that."""
    archive = folder / "earlier.tar"
    checkout = folder / "earlier"
    subprocess.run(["git", "archive", "-o", archive, commit], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, checkout, filter="data")
    return checkout
