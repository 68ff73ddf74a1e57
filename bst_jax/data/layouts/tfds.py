"""A data set that tensorflow-datasets has prepared, read without TensorFlow."""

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

_CHUNK_ROWS = 50_000


def files(data: DataSettings) -> LogFiles:
    # Imported here, since it takes seconds and other layouts do not need it.
    from tensorflow_datasets.core import read_only_builder, registered

    name, given = data.tfds.name, data.tfds.data_dir or data.path
    if not name:
        raise UserError("data.tfds.name is not set. Give a name such as movielens/100k-ratings.")
    data_dir = str(Path(given).expanduser()) if given else None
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
    folder = Path(builder.data_dir)
    paths = (folder / "features.json", *(p for s in splits for p in _shards(builder, s)))
    return LogFiles(Source(paths, decode=partial(_tables, builder, splits)))


def _shards(builder: Any, split: str) -> list[Path]:
    return [Path(path) for path in builder.info.splits[split].filepaths]


def _tables(builder: Any, splits: list[str]) -> Iterator[pa.Table]:
    """Fields become columns; nested ones are named `outer/inner`. `split` is added."""
    rows = (
        {"split": split} | dict(_columns(record))
        for split in splits
        for record in _records(builder, split)
    )
    total = sum(builder.info.splits[split].num_examples for split in splits)
    counted = iter(tqdm(rows, total=total, unit="row", disable=None, leave=False))
    while chunk := list(itertools.islice(counted, _CHUNK_ROWS)):
        yield pa.Table.from_pylist(chunk)


def _records(builder: Any, split: str) -> Iterator[dict]:
    count, expected = 0, builder.info.splits[split].num_examples
    for record in _serialized(builder, split):
        count += 1
        yield builder.info.features.deserialize_example_np(record)
    if count != expected:
        raise UserError(
            f"{builder.data_dir} has {count:,} of {expected:,} records. Prepare it again, "
            "as array_record: the Parquet writer of TFDS 4.9.10 loses rows."
        )


def _serialized(builder: Any, split: str) -> Iterator[bytes]:
    file_format = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if file_format == "tfrecord":
        # TFDS leaves this format to TensorFlow. A record is: length, a CRC, the data, a CRC.
        for path in _shards(builder, split):
            with path.open("rb") as file:
                while header := file.read(12):
                    (length,) = struct.unpack("<Q", header[:8])
                    yield file.read(length + 4)[:-4]
    elif file_format == "parquet":
        for path in _shards(builder, split):
            for batch in pq.ParquetFile(path).iter_batches():
                yield from batch[0].to_pylist()
    else:
        source = builder.as_data_source(split).data_source
        yield from (source[index] for index in range(len(source)))


def _columns(record: dict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _columns(value, f"{prefix}{name}/")
        elif np.ndim(value) < 2:  # Not an image.
            yield prefix + name, value.tolist() if hasattr(value, "tolist") else value
