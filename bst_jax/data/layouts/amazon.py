"""Amazon reviews of 2014, 2018 and 2023, as ratings or as JSON Lines, with their metadata."""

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
from bst_jax.data.reading.sources import LogFiles, Source, existing_path
from bst_jax.settings import DataSettings

_SENTENCE = re.compile(
    r".{60}|[:;<\"]|\d\d%|(\S+ ){2}\S+[.!]$|^Imported$|closure$|^(Machine|Hand) Wash|^Made in"
)
_HEADERLESS = {
    "2014": ("user_id", "item_id", "rating", "timestamp"),
    "2018": ("item_id", "user_id", "rating", "timestamp"),
}
_NAMES: dict[str, str | tuple[str, ...]] = {
    "user_id": "{reviewerID}",
    "item_id": ("{parent_asin}", "{asin}"),
    "rating": "{overall}",
    "timestamp": "{unixReviewTime}",
}


def files(data: DataSettings) -> LogFiles:
    path = existing_path(data.path, "data.path")
    found = [path]
    if path.is_dir():
        inside = (p for p in sorted(path.iterdir()) if p.is_file() and is_data(p))
        found = [p for p in inside if format_of(p) in ("text", "json", "parquet")]
    tables = [p for p in found if p.name.startswith(("meta", "items."))]
    if data.items_path:
        tables = [existing_path(data.items_path, "data.items_path")]
    reviews = [p for p in found if p not in tables]
    if len(reviews) != 1 or len(tables) > 1:
        raise UserError(
            f"{path} holds {len(reviews)} review files and {len(tables)} of metadata. Set "
            "data.path to one review file, and data.items_path to its metadata."
        )
    events = published(Source((reviews[0],)), data)
    if not tables:
        return LogFiles(events)
    if format_of(tables[0]) != "json":
        return LogFiles(events, items=Source((tables[0],)))
    return LogFiles(events, items=Source((tables[0],), decode=partial(_read_metadata, tables[0])))


def published(source: Source, data: DataSettings) -> Source:
    if not lacks_header(source.paths[0]):
        return replace(source, derived=_NAMES)
    if data.edition not in _HEADERLESS:
        raise UserError(
            f"{source.paths[0]} has no header. Set data.edition to 2014 if the user comes first, "
            "or to 2018 if the item does."
        )
    return replace(source, separator=",", names=_HEADERLESS[data.edition])


def _read_metadata(path: Path) -> Iterator[pa.Table]:
    """Each item's category, the last on its first path, and its brand."""
    items: dict[str, tuple[str | None, str | None]] = {}
    with open_text(path, "utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                try:
                    # 2014's lines are Python literals.
                    item = ast.literal_eval(line) if line.startswith("{'") else json.loads(line)
                    described = _category(item), item.get("brand") or item.get("store")
                    items.setdefault(item.get("parent_asin") or item["asin"], described)
                except (ValueError, SyntaxError, KeyError, AttributeError):
                    raise UserError(
                        f"{path}, line {number}, is no item's metadata: {line[:80]!r}."
                    ) from None
    columns = [list(items), *([item[i] for item in items.values()] for i in (0, 1))]
    yield pa.table([pa.array(c, pa.string()) for c in columns], ["item_id", "category", "brand"])


def _category(item: dict) -> str | None:
    steps = item.get("categories") or item.get("category") or []
    steps = steps[0] if steps and isinstance(steps[0], list) else steps
    if "category" in item:
        # In 2018's files, the product's bullet points can follow the path.
        bullets = item.get("feature") or ()
        steps = list(takewhile(lambda s: s not in bullets and not _SENTENCE.search(s), steps))
    return steps[-1] if steps else item.get("main_category") or item.get("main_cat")
