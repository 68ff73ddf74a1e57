"""This module codes the features that are vectors: lists of numbers, or texts through an encoder.

The store keeps each distinct vector once, centred and scaled. Of a long vector it keeps only the
first principal components, since batches would otherwise carry hundreds of numbers for each event
of a history. A *basis* is that whole projection, as fitted on the training rows.

A *cell* is the text that one row has in the feature's column.
"""

import glob
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.files import digest, file_digest
from bst_jax.data import cache
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_BETWEEN_NUMBERS = re.compile(r"[\x1f\s,;|]+")
_DECIMAL_COMMA = re.compile(r"\d,\d+[\s;|]+[-+\d]")  # "0,5; 1,25" would be read as four numbers.


def raw_vectors(texts: list[str], feature: Feature, data: DataSettings) -> np.ndarray:
    """Returns a vector for each of one or more cells, by parsing it or by encoding its text."""
    if feature.kind == "text":
        encoder = _encoder(_encoder_name(feature, data), encoder_digest(data))
        return np.asarray(encoder.encode(texts), np.float32)
    vectors = [_parse_vector(text, feature) for text in texts]
    lengths = {len(vector) for vector in vectors}
    if len(lengths) > 1:
        raise _length_error(feature, min(lengths), max(lengths))
    return np.stack(vectors)


def cached_vectors(texts: list[str], feature: Feature, data: DataSettings) -> np.ndarray:
    """Returns `raw_vectors`. Encoded texts are cached outside the store, for new ones to reuse."""
    if feature.kind != "text":
        return raw_vectors(texts, feature, data)

    def build(folder: Path) -> None:
        np.save(folder / "vectors.npy", raw_vectors(texts, feature, data))

    name = digest([encoder_digest(data) or _encoder_name(feature, data), texts])
    folder = cache.folder_built_once(cache.cache_root(data.cache_dir) / "vectors" / name, build)
    return np.load(folder / "vectors.npy")


def fitted_basis(vectors: np.ndarray, max_width: int) -> np.ndarray:
    """Returns the projection that gives these vectors a mean of 0 and a mean square of 1.

    Its last row is an offset, and the rows before it are a matrix: see `projected`. Vectors of up
    to `max_width` numbers are standardised column by column. Longer ones are reduced to that many
    principal components, which keep their relative sizes.
    """
    mean = vectors.mean(0, dtype=np.float64)
    if len(mean) <= max_width:
        # A constant column is divided by infinity, and so becomes 0.
        deviations = np.where(np.ptp(vectors, 0) > 0, vectors.std(0, np.float64), np.inf)
        matrix = np.diag(1 / deviations)
    else:
        variances, axes = np.linalg.eigh(np.cov(vectors.T, bias=True))  # in ascending order
        scale = np.sqrt(max(variances[-max_width:].mean(), 0))
        matrix = axes[:, ::-1][:, :max_width] / (scale or 1)
    return np.vstack([matrix, -mean @ matrix])


def projected(vectors: np.ndarray, basis: np.ndarray, feature: Feature) -> np.ndarray:
    """Returns raw vectors after the projection that `fitted_basis` gave."""
    matrix = basis[:-1]
    offset = basis[-1]
    if vectors.shape[1] != len(matrix):
        raise _length_error(feature, vectors.shape[1], len(matrix))
    return (vectors @ matrix + offset).astype(np.float32)


def encode_cells(
    store: EventStore, texts: Texts, known: TextIndex | None, feature: Feature, data: DataSettings
) -> np.ndarray:
    """Returns each cell's vector in the store's projection. A missing one is all zeros.

    `known` holds the texts whose vectors the store has already, which are not encoded again.
    """
    stored_rows = known.lookup(texts) if known else np.full(len(texts), -1)
    vectors = store.field_lists(feature.field)[np.maximum(stored_rows, 0)]  # Row 0 is all zeros.
    new_texts = {row: text for row, text in enumerate(texts) if text and stored_rows[row] < 0}
    if new_texts:
        distinct_texts = list(dict.fromkeys(new_texts.values()))
        raw = raw_vectors(distinct_texts, feature, data)
        distinct_vectors = projected(raw, store.field_basis(feature.field), feature)
        index_by_text = {text: index for index, text in enumerate(distinct_texts)}
        indexes = [index_by_text[text] for text in new_texts.values()]
        vectors[list(new_texts)] = distinct_vectors[indexes]
    return vectors


def _parse_vector(text: str, feature: Feature) -> np.ndarray:
    """Returns the numbers of a cell such as "[0.1, -2]"."""
    try:
        numbers = np.array(_BETWEEN_NUMBERS.split(text.strip("[](){} \n")), np.float32)
    except ValueError:
        numbers = None
    if numbers is None or not np.isfinite(numbers).all() or _DECIMAL_COMMA.search(text):
        raise UserError(
            f"Column {feature.column!r} has {text[:40]!r}, which is not a list of finite numbers. "
            f"Write it like [0.1, -2], or give the column another kind in {feature.key}."
        )
    return numbers


def _length_error(feature: Feature, one: int, other: int) -> UserError:
    return UserError(
        f"Column {feature.column!r} has vectors of {one:,} and of {other:,} numbers. Give them all "
        "one length, or leave a row's vector out."
    )


class _FileVersion(NamedTuple):
    """These are the facts about a file that change whenever its content does."""

    name: str
    size: int
    modified_ns: int
    changed_ns: int


def encoder_digest(data: DataSettings) -> str:
    """Returns a digest of the files in the text encoder's folder.

    It is empty if the encoder is given by a hub id, or if no feature is a text.
    """
    folder = Path(data.features.text_encoder)
    has_text = any(feature.kind == "text" for feature in declared_features(data))
    if not (data.features.text_encoder and has_text and folder.is_dir()):
        return ""
    # Unlike rglob, this follows links and leaves out what is hidden, such as .git.
    names = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)))  # noqa: PTH207
    versions = []
    for name in names:
        if (folder / name).is_file():
            stat = (folder / name).stat()
            file_version = _FileVersion(
                name.as_posix(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
            )
            versions.append(file_version)
    return _folder_digest(folder.resolve(), tuple(versions))


@lru_cache(2)
def _folder_digest(folder: Path, versions: tuple[_FileVersion, ...]) -> str:
    """Returns a digest of these files' content. They are read again only if a version changes."""
    return digest({version.name: file_digest(folder / version.name) for version in versions})


def _encoder_name(feature: Feature, data: DataSettings) -> str:
    if not data.features.text_encoder:
        raise UserError(
            f"{feature.key} declares {feature.column!r} as text. Set data.features.text_encoder to "
            "a folder or a hub id, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return data.features.text_encoder


@lru_cache(2)
def _encoder(name: str, folder_digest: str) -> Any:
    """Loads a sentence encoder. `folder_digest` only makes the cache notice a changed folder."""
    try:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name)
    except ImportError:
        raise UserError('A text feature needs the extra: pip install ".[text]".') from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.features.text_encoder={name} cannot be loaded: {error!s:.300}"
        ) from None
