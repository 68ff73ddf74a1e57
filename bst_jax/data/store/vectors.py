"""Features that are vectors: columns of numbers, or texts through a sentence encoder.

The store keeps each distinct vector once, centred and scaled. A long one keeps its first principal
components, since batches would otherwise carry hundreds of numbers for each past event.
"""

import glob
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.files import file_digest
from bst_jax.data import cache
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_BETWEEN_NUMBERS = re.compile(r"[\x1f\s,;|]+")
_DECIMAL_COMMA = re.compile(r"\d,\d+[\s;|]+[-+\d]")  # as in 0,5; 1,25


def raw_vectors(texts: list[str], feature: Feature, data: DataSettings) -> np.ndarray:
    """A row for each of one or more texts."""
    if feature.kind == "text":
        encoder = _encoder(_encoder_name(feature, data), encoder_digest(data))
        return np.asarray(encoder.encode(texts), np.float32)
    rows = [_numbers(text, feature) for text in texts]
    if len(lengths := sorted({len(row) for row in rows})) > 1:
        raise _other_length(feature, lengths[0], lengths[-1])
    return np.stack(rows)


def cached_vectors(texts: list[str], feature: Feature, data: DataSettings) -> np.ndarray:
    """`raw_vectors`, which outlast the store where an encoder has to make them."""
    if feature.kind != "text":
        return raw_vectors(texts, feature, data)

    def build(folder: Path) -> None:
        np.save(folder / "vectors.npy", raw_vectors(texts, feature, data))

    name = cache.digest([encoder_digest(data) or _encoder_name(feature, data), texts])
    folder = cache.folder_built_once(cache.cache_root(data.cache_dir) / "vectors" / name, build)
    return np.load(folder / "vectors.npy")


def encoder_digest(data: DataSettings) -> str:
    """Of the files of the encoder's folder. It is empty for a hub id, and without text features."""
    folder = Path(data.features.text_encoder)
    has_text = any(feature.kind == "text" for feature in declared_features(data))
    if not (data.features.text_encoder and has_text and folder.is_dir()):
        return ""
    # Unlike rglob, this follows links and leaves out what is hidden, such as .git.
    names = sorted(map(Path, glob.glob("**", root_dir=folder, recursive=True)))  # noqa: PTH207
    stats = {name.as_posix(): (folder / name).stat() for name in names if (folder / name).is_file()}
    versions = tuple((n, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats.items())
    return _content_digest(folder.resolve(), versions)


@lru_cache(2)
def _content_digest(folder: Path, versions: tuple) -> str:
    return cache.digest({name: file_digest(folder / name) for name, *_ in versions})


def fitted_basis(vectors: np.ndarray, most: int) -> np.ndarray:
    """A matrix, and a last row to add, that give these rows a mean of 0 and a mean square of 1."""
    mean = vectors.mean(0, dtype=np.float64)
    axes = np.diag(1 / np.where(np.ptp(vectors, 0) > 0, vectors.std(0, np.float64), np.inf))
    if len(mean) > most:
        variances, axes = np.linalg.eigh(np.cov(vectors.T, bias=True))
        axes = axes[:, ::-1][:, :most] / (np.sqrt(max(variances[-most:].mean(), 0)) or 1)
    return np.vstack([axes, -mean @ axes])


def projected(vectors: np.ndarray, basis: np.ndarray, feature: Feature) -> np.ndarray:
    if vectors.shape[1] != len(basis) - 1:
        raise _other_length(feature, vectors.shape[1], len(basis) - 1)
    return (vectors @ basis[:-1] + basis[-1]).astype(np.float32)


def coded(
    store: EventStore, texts: Texts, known: TextIndex | None, feature: Feature, data: DataSettings
) -> np.ndarray:
    """In the store's basis, where a missing one is all 0. `known` texts are not encoded again."""
    held = known.places(texts) if known else np.full(len(texts), -1)
    rows = store.field_lists(feature.field)[np.maximum(held, 0)]
    new = [at for at, text in enumerate(texts) if text and held[at] < 0]
    if places := {text: at for at, text in enumerate(dict.fromkeys(str(texts[at]) for at in new))}:
        raw = raw_vectors([*places], feature, data)
        vectors = projected(raw, store.field_basis(feature.field), feature)
        rows[new] = vectors[[places[str(texts[at])] for at in new]]
    return rows


def _numbers(text: str, feature: Feature) -> np.ndarray:
    try:
        numbers = np.array(_BETWEEN_NUMBERS.split(text.strip("[](){} \n")), np.float32)
        if np.isfinite(numbers).all() and not _DECIMAL_COMMA.search(text):
            return numbers
    except ValueError:
        pass
    raise UserError(
        f"Column {feature.column!r} has {text[:40]!r}, which is no list of finite numbers. "
        f"Write it like [0.1, -2], or give the column another kind in {feature.key}."
    )


def _other_length(feature: Feature, one: int, other: int) -> UserError:
    return UserError(
        f"Column {feature.column!r} has vectors of {one:,} and of {other:,} numbers. Give them all "
        "one length, or leave a row's vector out."
    )


def _encoder_name(feature: Feature, data: DataSettings) -> str:
    if not data.features.text_encoder:
        raise UserError(
            f"{feature.key} declares {feature.column!r} as text. Set data.features.text_encoder to "
            "a folder or a hub id, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return data.features.text_encoder


@lru_cache(2)
def _encoder(name: str, content: str) -> Any:
    """`content` only tells the cache when the folder has changed."""
    try:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name)
    except ImportError:
        raise UserError('A text feature needs the extra: pip install ".[text]".') from None
    except (OSError, ValueError) as error:
        raise UserError(
            f"data.features.text_encoder={name} cannot be loaded: {error!s:.300}"
        ) from None
