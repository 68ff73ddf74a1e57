"""This layout reads a data set that tensorflow-datasets (TFDS) has prepared, without TensorFlow.

Each record becomes a row, and each of its fields a column. A nested field is named `outer/inner`.
A column `split` says which of the data set's splits a row came from.
"""

import itertools
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

_ROWS_PER_CHUNK = 50_000
# In a TFRecord file, a record is the data's length, a checksum, the data, and another checksum.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4


def files(data: DataSettings) -> LogFiles:
    """Returns the split `data.tfds.split` of the data set `data.tfds.name`, or all its splits."""
    # This import takes seconds, and the other layouts do not need it.
    from tensorflow_datasets.core import read_only_builder, registered

    name = data.tfds.name
    if not name:
        raise UserError("data.tfds.name is not set. Give a name such as movielens/100k-ratings.")
    given_dir = data.tfds.data_dir or data.path
    data_dir = str(Path(given_dir).expanduser()) if given_dir else None
    try:
        builder = read_only_builder.builder_from_files(name, data_dir=data_dir)
    except (registered.DatasetNotFoundError, ValueError):
        raise UserError(
            f"Found no prepared data set {name!r} in {data_dir or 'the default folder of TFDS'}. "
            "Prepare it with TFDS first, and check data.tfds.name and data.tfds.data_dir."
        ) from None
    splits = [data.tfds.split] if data.tfds.split else sorted(builder.info.splits)
    if splits[0] not in builder.info.splits:
        raise UserError(f"data.tfds.split must be one of: {', '.join(builder.info.splits)}.")

    # The reader calls `decode`, and does not open these paths. They identify the data to the cache.
    paths = [Path(builder.data_dir) / "features.json"]
    for split in splits:
        paths += _shard_paths(builder, split)
    return LogFiles(Source(tuple(paths), decode=partial(_read_tables, builder, splits)))


def _shard_paths(builder: Any, split: str) -> list[Path]:
    """Returns the files that hold a split's records."""
    return [Path(path) for path in builder.info.splits[split].filepaths]


def _read_tables(builder: Any, splits: list[str]) -> Iterator[pa.Table]:
    """Yields the rows of these splits as Arrow tables, and shows a progress bar."""
    rows = (
        {"split": split} | dict(_flatten(record))
        for split in splits
        for record in _read_records(builder, split)
    )
    total = sum(builder.info.splits[split].num_examples for split in splits)
    rows_with_progress = iter(tqdm(rows, total=total, unit="row", disable=None, leave=False))
    while chunk := list(itertools.islice(rows_with_progress, _ROWS_PER_CHUNK)):
        yield pa.Table.from_pylist(chunk)


def _read_records(builder: Any, split: str) -> Iterator[dict]:
    """Yields a split's records as dicts, and refuses it if their number is not as stated."""
    expected = builder.info.splits[split].num_examples
    count = 0
    for record in _read_serialized_records(builder, split):
        count += 1
        yield builder.info.features.deserialize_example_np(record)
    if count != expected:
        raise UserError(
            f"{builder.data_dir} has {count:,} of {expected:,} records. Prepare it again, "
            "as array_record: the Parquet writer of TFDS 4.9.10 loses rows."
        )


def _read_serialized_records(builder: Any, split: str) -> Iterator[bytes]:
    """Yields the bytes of each record, from whichever file format the data set was prepared in."""
    file_format = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if file_format == "tfrecord":
        for path in _shard_paths(builder, split):
            yield from _read_tfrecord_file(path)
    elif file_format == "parquet":
        for path in _shard_paths(builder, split):
            for batch in pq.ParquetFile(path).iter_batches():
                yield from batch[0].to_pylist()  # Its one column holds the serialized records.
    else:
        source = builder.as_data_source(split).data_source
        for index in range(len(source)):
            yield source[index]


def _read_tfrecord_file(path: Path) -> Iterator[bytes]:
    """Yields the records of a TFRecord file, which TFDS itself can only read with TensorFlow."""
    with path.open("rb") as file:
        while header := file.read(_LENGTH_BYTES + _CHECKSUM_BYTES):
            (length,) = struct.unpack("<Q", header[:_LENGTH_BYTES])
            yield file.read(length + _CHECKSUM_BYTES)[:-_CHECKSUM_BYTES]


def _flatten(record: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each field's column name and Python value. Images and other matrices are left out."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        elif np.ndim(value) < 2:
            yield prefix + name, value.tolist() if hasattr(value, "tolist") else value
