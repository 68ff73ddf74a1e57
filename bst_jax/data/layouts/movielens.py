"""This is the layout of the MovieLens ratings, whose editions each have their own file format.

All editions get the same columns, so that one config serves them all. The events have `user_id`,
`item_id`, `rating` and `timestamp`, the users `age`, `gender` and `occupation`, and the films
`genres`, `first_genre` and `year`.

The formulas under `derived` are SQL, in which `{title}` stands for the file's column `title`.
"""

from dataclasses import replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.layouts import recbole
from bst_jax.data.layouts.downloads import Archive, downloaded
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.formats import inner_name
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

_SITE = "https://files.grouplens.org/datasets/movielens"
_SHA256 = {
    "100k": "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229",
    "1m": "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
    "25m": "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa",
}
ARCHIVES = {
    edition: Archive(f"{_SITE}/ml-{edition}.zip", f"sha256:{digest}")
    for edition, digest in _SHA256.items()
}
# The 100K edition has a column of 0 and 1 for each of these genres.
GENRES_100K = """unknown Action Adventure Animation Children Comedy Crime Documentary Drama
    Fantasy FilmNoir Horror Musical Mystery Romance SciFi Thriller War Western
""".split()  # noqa: SIM905

_RATING_COLUMNS = ("user_id", "item_id", "rating", "timestamp")
# Files of ratings with these suffixes have no header.
_SEPARATOR_BY_SUFFIX = {".data": "\t", ".base": "\t", ".test": "\t", ".dat": "::"}
_FIRST_GENRE_SQL = "split_part({genres}, '|', 1)"
_YEAR_SQL = r"nullif(regexp_extract({title}, '.*\(([12]\d\d\d)\)', 1), '')"  # from `Heat (1995)`
# Editions after 1M say nothing of their users, so these features are unknown throughout.
_UNKNOWN_USER_FEATURES = dict.fromkeys(("age", "gender", "occupation"), "NULL::VARCHAR")


def files(data: DataSettings) -> LogFiles:
    """Returns the files in `data.path`. If that is not set, `data.edition` is downloaded."""
    folder = given_folder(data) if data.path else _download(data)
    if files_in(folder, "u.data", required=False):
        return _files_of_100k(folder)
    if files_in(folder, "ratings.dat", required=False):
        return _files_of_1m(folder)
    if files_in(folder, "ratings.csv", required=False):
        return _csv_files(folder)
    if files_in(folder, "*.inter", required=False):
        return _recbole_files(data)
    raise UserError(f"{folder} has no u.data, ratings.dat or ratings.csv. Check data.path.")


def describe_ratings(source: Source, data: DataSettings) -> Source:
    """Returns a single file of ratings, of any edition, with our names for its columns."""
    suffix = Path(inner_name(source.paths[0])).suffix
    if suffix in _SEPARATOR_BY_SUFFIX:
        return replace(source, separator=_SEPARATOR_BY_SUFFIX[suffix], names=_RATING_COLUMNS)
    return replace(source, derived={"item_id": "{movieId}"})


def _download(data: DataSettings) -> Path:
    """Returns the folder of `data.edition` in the cache. The default edition is 100K."""
    edition = data.edition.lower() or "100k"
    if edition not in ARCHIVES:
        raise UserError(f"data.edition cannot be {edition!r}. Use one of: {', '.join(ARCHIVES)}.")
    return downloaded(ARCHIVES[edition], data.cache_dir)


def _files_of_100k(folder: Path) -> LogFiles:
    """Describes the 100K edition, whose files have no headers."""
    ratings = Source(files_in(folder, "u.data"), separator="\t", names=_RATING_COLUMNS)
    users = Source(
        files_in(folder, "u.user"),
        separator="|",
        names=("user_id", "age", "gender", "occupation", "zip"),
    )
    # Each of these is a genre's name if the film has that genre, and otherwise NULL.
    genres = ", ".join(f"CASE WHEN {{{genre}}} = '1' THEN '{genre}' END" for genre in GENRES_100K)
    films = Source(
        files_in(folder, "u.item"),
        separator="|",
        names=("item_id", "title", "release_date", "video_release_date", "url", *GENRES_100K),
        encoding="latin-1",
        derived={
            "first_genre": f"coalesce({genres})",
            "genres": f"concat_ws('|', {genres})",
            "year": _YEAR_SQL,
        },
    )
    return LogFiles(ratings, users=users, items=films)


def _files_of_1m(folder: Path) -> LogFiles:
    """Describes the 1M and 10M editions, which have `::` between fields. 10M has no users."""
    ratings = Source(files_in(folder, "ratings.dat"), separator="::", names=_RATING_COLUMNS)
    films = Source(
        files_in(folder, "movies.dat"),
        separator="::",
        names=("item_id", "title", "genres"),
        encoding="latin-1",
        derived={"first_genre": _FIRST_GENRE_SQL, "year": _YEAR_SQL},
    )
    user_files = files_in(folder, "users.dat", required=False)
    if not user_files:
        return LogFiles(replace(ratings, derived=dict(_UNKNOWN_USER_FEATURES)), items=films)
    user_columns = ("user_id", "gender", "age", "occupation", "zip")
    users = Source(user_files, separator="::", names=user_columns)
    return LogFiles(ratings, users=users, items=films)


def _csv_files(folder: Path) -> LogFiles:
    """Describes the later editions, such as 25M, which are CSV files with headers."""
    ratings = Source(
        files_in(folder, "ratings.csv"),
        derived={"item_id": "{movieId}", **_UNKNOWN_USER_FEATURES},
    )
    films = Source(
        files_in(folder, "movies.csv"),
        derived={"item_id": "{movieId}", "first_genre": _FIRST_GENRE_SQL, "year": _YEAR_SQL},
    )
    return LogFiles(ratings, items=films)


def _recbole_files(data: DataSettings) -> LogFiles:
    """Describes RecBole's conversion of any edition."""
    log = recbole.files(data)
    if not log.users:
        log = replace(log, events=replace(log.events, derived=dict(_UNKNOWN_USER_FEATURES)))
    if log.items:
        film_columns: dict[str, str | tuple[str, ...]] = {
            "first_genre": recbole.FIRST_CATEGORY,
            "genres": recbole.CATEGORIES,
            "year": "try_cast({release_year} AS INT)::VARCHAR",
        }
        log = replace(log, items=replace(log.items, derived=film_columns))
    return log
