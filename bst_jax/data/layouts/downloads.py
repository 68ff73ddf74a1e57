"""Fetching and unpacking a publisher's archive, whole or not at all."""

import hashlib
import http.client
import logging
import shutil
import tarfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.data.cache import cache_root, folder_built_once

logger = logging.getLogger(__name__)
TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str  # "algorithm:hex digits"


def downloaded(archive: Archive, cache_dir: str) -> Path:
    """The archive's top folder. A copy that the user put in the cache is used as it is."""
    path = cache_root(cache_dir) / "downloads" / archive.url.rpartition("/")[2]

    def unpack(folder: Path) -> None:
        if path.exists():
            _verify(path, archive, f"Delete {path}, and run again.")
        else:
            _fetch(archive, path)
        if tarfile.is_tarfile(path):
            shutil.unpack_archive(path, folder, filter="data")
        else:
            shutil.unpack_archive(path, folder)

    unpacked = folder_built_once(path.with_name(path.name.partition(".")[0]), unpack)
    return next(inner for inner in sorted(unpacked.iterdir()) if inner.is_dir())


def _fetch(archive: Archive, path: Path) -> None:
    logger.info("Downloading %s", archive.url)
    by_hand = f"Fetch {archive.url} yourself and put it at {path}, or set data.path to its folder."
    with files.atomic(path) as partial, partial.open("wb") as file:
        try:
            with (
                urllib.request.urlopen(archive.url, timeout=TIMEOUT_SECONDS) as response,
                tqdm.wrapattr(file, "write", response.length, disable=None) as counted,
            ):
                shutil.copyfileobj(response, counted)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"The download failed ({error}). {by_hand}") from None
        file.flush()
        _verify(partial, archive, by_hand)


def _verify(path: Path, archive: Archive, fix: str) -> None:
    algorithm, expected = archive.checksum.split(":")
    with path.open("rb") as file:
        if hashlib.file_digest(file, algorithm).hexdigest() != expected:
            raise UserError(f"The copy of {archive.url} fails its {algorithm} checksum. {fix}")
