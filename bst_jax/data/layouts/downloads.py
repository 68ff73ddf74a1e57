"""This module downloads a publisher's archive into the cache, checks it, and unpacks it.

Each step is atomic, so an interrupted run leaves nothing that a later one would take as complete.
"""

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
    """An `Archive` is a zip or tar file that holds a data set in one top folder.

    Attributes:
        url: Where its publisher offers it.
        checksum: Its digest, written as `algorithm:hex digits`.
    """

    url: str
    checksum: str


def downloaded(archive: Archive, cache_dir: str) -> Path:
    """Returns the archive's top folder in the cache, and downloads and unpacks it if need be.

    A user without a connection can put a copy of the archive in the cache, and that is then used.
    """
    file_name = archive.url.rpartition("/")[2]
    path = cache_root(cache_dir) / "downloads" / file_name

    def unpack(folder: Path) -> None:
        if path.exists():
            _verify_checksum(path, archive, advice=f"Delete {path}, and run again.")
        else:
            _download(archive, path)
        if tarfile.is_tarfile(path):
            # The filter keeps members from being written outside the folder.
            shutil.unpack_archive(path, folder, filter="data")
        else:
            shutil.unpack_archive(path, folder)

    name_without_suffixes = file_name.partition(".")[0]
    unpacked = folder_built_once(path.with_name(name_without_suffixes), unpack)
    return next(entry for entry in sorted(unpacked.iterdir()) if entry.is_dir())


def _download(archive: Archive, path: Path) -> None:
    """Downloads the archive. It appears at `path` only once it has passed its checksum."""
    logger.info("Downloading %s", archive.url)
    advice = f"Fetch {archive.url} yourself and put it at {path}, or set data.path to its folder."
    with files.atomic(path) as partial_path, partial_path.open("wb") as file:
        try:
            with (
                urllib.request.urlopen(archive.url, timeout=TIMEOUT_SECONDS) as response,
                tqdm.wrapattr(file, "write", response.length, disable=None) as file_with_progress,
            ):
                shutil.copyfileobj(response, file_with_progress)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"The download failed ({error}). {advice}") from None
        file.flush()
        _verify_checksum(partial_path, archive, advice)


def _verify_checksum(path: Path, archive: Archive, advice: str) -> None:
    """Refuses a file that is not the archive. The error ends in the `advice`."""
    algorithm, expected_digest = archive.checksum.split(":")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, algorithm).hexdigest()
    if digest != expected_digest:
        raise UserError(f"The copy of {archive.url} fails its {algorithm} checksum. {advice}")
