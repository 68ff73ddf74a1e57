"""Which files make up a log: the user's own, or a publisher's folder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.data import shop
from bst_jax.data.tables import Source
from bst_jax.errors import UserError

ML_100K_GENRES = """unknown Action Adventure Animation Children Comedy Crime Documentary Drama
    Fantasy FilmNoir Horror Musical Mystery Romance SciFi Thriller War Western
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class LogFiles:
    events: Source
    users: Source | None = None
    items: Source | None = None

    @property
    def sources(self) -> dict[str, Source]:
        return {role: source for role, source in vars(self).items() if source}


def find_files(data: ConfigDict) -> LogFiles:
    if data.layout not in LAYOUTS:
        raise UserError(f"data.layout cannot be {data.layout!r}. Use one of: {', '.join(LAYOUTS)}.")
    return LAYOUTS[data.layout](data)


def _own_log(data: ConfigDict) -> LogFiles:
    def source(key: str) -> Source:
        path = _given_path(data, key)
        if not path.is_file():
            raise UserError(f"{path} is a folder. Set data.{key} to a CSV or Parquet file.")
        return Source((path,))

    return LogFiles(
        source("path"),
        source("users_path") if data.users_path else None,
        source("items_path") if data.items_path else None,
    )


def _simulated_shop(data: ConfigDict) -> LogFiles:
    folder = shop.cached_files(data)
    return LogFiles(*(Source((folder / f"{name}.parquet",)) for name in shop.TABLES))


def _kuairand(data: ConfigDict) -> LogFiles:
    first_tag = {"first_tag": "split_part({tag}, ',', 1)"}
    return LogFiles(
        Source(_in_folder(data, "log_standard_*.csv")),
        Source(_in_folder(data, "user_features_*.csv")),
        Source(_in_folder(data, "video_features_basic_*.csv"), derived=first_tag),
    )


def _movielens(data: ConfigDict) -> LogFiles:
    flags = ", ".join(f"CASE WHEN {{{g}}} = '1' THEN '{g}' END" for g in ML_100K_GENRES)
    genres = {"first_genre": f"coalesce({flags})", "genres": f"concat_ws('|', {flags})"}
    film = ("item_id", "title", "release_date", "video_release_date", "url", *ML_100K_GENRES)
    return LogFiles(
        Source(_in_folder(data, "u.data"), "\t", ("user_id", "item_id", "rating", "timestamp")),
        Source(_in_folder(data, "u.user"), "|", ("user_id", "age", "gender", "occupation", "zip")),
        Source(_in_folder(data, "u.item"), "|", film, "latin-1", genres),
    )


def _amazon(data: ConfigDict) -> LogFiles:
    items = Source(_in_folder(data, "items.csv"))
    return LogFiles(Source(_in_folder(data, "events.csv")), items=items)


def _given_path(data: ConfigDict, key: str) -> Path:
    if not data[key]:
        raise UserError(f"data.{key} is not set. Add --config.data.{key}=YOUR_DATA.")
    path = Path(data[key]).expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist. Check data.{key}.")
    return path


def _in_folder(data: ConfigDict, pattern: str) -> tuple[Path, ...]:
    folder = _given_path(data, "path")
    paths = sorted(folder.glob(pattern)) or sorted(folder.glob(f"data/{pattern}"))
    if not paths:
        raise UserError(
            f"{folder} has no {pattern}. Set data.path to the folder of the {data.layout} files."
        )
    return tuple(paths)


LAYOUTS: dict[str, Callable[[ConfigDict], LogFiles]] = {
    "log": _own_log,
    "shop": _simulated_shop,
    "kuairand": _kuairand,
    "movielens": _movielens,
    "amazon": _amazon,
}
