"""This is the layout of the Amazon review data sets of 2014, 2018 and 2023.

The events are one file, either of ratings as CSV or of whole reviews as JSON Lines. An optional
file of metadata gives each item its category and its brand.
"""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.layouts.folders import lacks_header
from bst_jax.data.reading.formats import format_of, open_text
from bst_jax.data.reading.parts import is_data
from bst_jax.data.reading.sources import LogFiles, Source, training_data_path
from bst_jax.settings import DataSettings

# This matches a line of marketing, such as `100% Cotton`, as opposed to a category's name.
_MARKETING_TEXT = re.compile(
    r".{60}|[:;<\"]|\d\d%|(\S+ ){2}\S+[.!]$|^Imported$|closure$|^(Machine|Hand) Wash|^Made in"
)
# The files of ratings have no header, and the editions order their columns differently.
_RATING_COLUMNS = {
    "2014": ("user_id", "item_id", "rating", "timestamp"),
    "2018": ("item_id", "user_id", "rating", "timestamp"),
}
# These give our names to the columns of the files that do name them. `{asin}` stands for a file's
# column `asin`. Of several formulas, the first whose column exists is used.
_RENAMED_COLUMNS: dict[str, str | tuple[str, ...]] = {
    "user_id": "{reviewerID}",
    "item_id": ("{parent_asin}", "{asin}"),
    "rating": "{overall}",
    "timestamp": "{unixReviewTime}",
}


def files(data: DataSettings) -> LogFiles:
    """Returns the reviews and any metadata. `data.path` is the review file, or their folder."""
    path = training_data_path(data.path, "data.path")
    candidates = [path]
    if path.is_dir():
        candidates = [file for file in sorted(path.iterdir()) if _is_table(file)]
    metadata = [file for file in candidates if file.name.startswith(("meta", "items."))]
    if data.items_path:
        metadata = [training_data_path(data.items_path, "data.items_path")]
    reviews = [file for file in candidates if file not in metadata]
    if len(reviews) != 1 or len(metadata) > 1:
        raise UserError(
            f"{path} holds {len(reviews)} review files and {len(metadata)} of metadata. Set "
            "data.path to one review file, and data.items_path to its metadata."
        )

    events = describe_reviews(Source((reviews[0],)), data)
    if not metadata:
        return LogFiles(events)
    items = Source((metadata[0],))
    if format_of(metadata[0]) == "json":  # Otherwise the user has made a plain table of it.
        items = replace(items, decode=partial(_read_metadata, metadata[0]))
    return LogFiles(events, items=items)


def describe_reviews(source: Source, data: DataSettings) -> Source:
    """Returns a source of reviews or ratings with our names for its columns."""
    if not lacks_header(source.paths[0]):
        return replace(source, derived=_RENAMED_COLUMNS)
    if data.edition not in _RATING_COLUMNS:
        raise UserError(
            f"{source.paths[0]} has no header. Set data.edition to 2014 if the user comes first, "
            "or to 2018 if the item does."
        )
    return replace(source, separator=",", names=_RATING_COLUMNS[data.edition])


def _is_table(path: Path) -> bool:
    """Says whether a folder's entry is a data file in a format that reviews come in."""
    return path.is_file() and is_data(path) and format_of(path) in ("text", "json", "parquet")


def _read_metadata(path: Path) -> Iterator[pa.Table]:
    """Yields one table with each item's category and brand. An item's first line counts."""
    categories: dict[str, str | None] = {}
    brands: dict[str, str | None] = {}
    with open_text(path, "utf-8-sig") as file:
        for line_number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                # The lines of 2014 are Python literals, and not JSON.
                item = ast.literal_eval(line) if line.startswith("{'") else json.loads(line)
                item_id = item.get("parent_asin") or item["asin"]
                categories.setdefault(item_id, _category(item))
                brands.setdefault(item_id, item.get("brand") or item.get("store"))
            except (ValueError, SyntaxError, KeyError, AttributeError):
                raise UserError(
                    f"{path}, line {line_number}, is not an item's metadata: {line[:80]!r}."
                ) from None
    columns = {"item_id": categories, "category": categories.values(), "brand": brands.values()}
    yield pa.table({name: pa.array(list(values), pa.string()) for name, values in columns.items()})


def _category(item: dict) -> str | None:
    """Returns the most specific category on an item's first path, or else its main category."""
    path = item.get("categories") or item.get("category") or []
    if path and isinstance(path[0], list):  # The item has several paths.
        path = path[0]
    if "category" in item:
        # In the files of 2018, the product's bullet points can follow the path.
        bullet_points = item.get("feature") or ()

        def is_category(text: str) -> bool:
            return text not in bullet_points and not _MARKETING_TEXT.search(text)

        path = list(takewhile(is_category, path))
    if path:
        return path[-1]
    return item.get("main_category") or item.get("main_cat")
