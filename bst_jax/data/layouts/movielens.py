"""MovieLens 100K, 1M and the later CSVs, under one set of column names."""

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
ARCHIVES = {
    edition: Archive(f"{_SITE}/ml-{edition}.zip", f"sha256:{checksum}")
    for edition, checksum in (
        ("100k", "50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229"),
        ("1m", "a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20"),
        ("25m", "8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa"),
    )
}
GENRES_100K = """unknown Action Adventure Animation Children Comedy Crime Documentary Drama
    Fantasy FilmNoir Horror Musical Mystery Romance SciFi Thriller War Western
""".split()  # noqa: SIM905
_RATINGS = ("user_id", "item_id", "rating", "timestamp")
_FIRST_GENRE = "split_part({genres}, '|', 1)"
_YEAR = r"nullif(regexp_extract({title}, '.*\(([12]\d\d\d)\)', 1), '')"
# Editions after 1M say nothing of their users, so these features are unknown throughout.
_NO_USERS = dict.fromkeys(("age", "gender", "occupation"), "NULL::VARCHAR")


def files(data: DataSettings) -> LogFiles:
    folder = given_folder(data) if data.path else _download(data)
    for marker, read in (("u.data", _100k), ("ratings.dat", _1m), ("ratings.csv", _csv)):
        if files_in(folder, marker, required=False):
            return read(folder)
    if files_in(folder, "*.inter", required=False):
        atomic = recbole.files(data)
        if not atomic.users:
            atomic = replace(atomic, events=replace(atomic.events, derived=dict(_NO_USERS)))
        film: dict[str, str | tuple[str, ...]] = {
            "first_genre": recbole.FIRST_CATEGORY,
            "genres": recbole.CATEGORIES,
            "year": "try_cast({release_year} AS INT)::VARCHAR",
        }
        return replace(atomic, items=atomic.items and replace(atomic.items, derived=film))
    raise UserError(f"{folder} has no u.data, ratings.dat or ratings.csv. Check data.path.")


def published(source: Source, data: DataSettings) -> Source:
    """How to read one file of ratings, of any edition, as rows to score."""
    suffix = Path(inner_name(source.paths[0])).suffix
    if separator := {".data": "\t", ".base": "\t", ".test": "\t", ".dat": "::"}.get(suffix):
        return replace(source, separator=separator, names=_RATINGS)
    return replace(source, derived={"item_id": "{movieId}"})


def _download(data: DataSettings) -> Path:
    edition = data.edition.lower() or "100k"
    if edition not in ARCHIVES:
        raise UserError(f"data.edition cannot be {edition!r}. Use one of: {', '.join(ARCHIVES)}.")
    return downloaded(ARCHIVES[edition], data.cache_dir)


def _100k(folder: Path) -> LogFiles:
    flags = ", ".join(f"CASE WHEN {{{g}}} = '1' THEN '{g}' END" for g in GENRES_100K)
    film = ("item_id", "title", "release_date", "video_release_date", "url", *GENRES_100K)
    return LogFiles(
        Source(files_in(folder, "u.data"), "\t", _RATINGS),
        Source(files_in(folder, "u.user"), "|", ("user_id", "age", "gender", "occupation", "zip")),
        Source(
            files_in(folder, "u.item"),
            "|",
            film,
            "latin-1",
            {
                "first_genre": f"coalesce({flags})",
                "genres": f"concat_ws('|', {flags})",
                "year": _YEAR,
            },
        ),
    )


def _1m(folder: Path) -> LogFiles:
    ratings = Source(files_in(folder, "ratings.dat"), "::", _RATINGS)
    film = ("item_id", "title", "genres")
    films = Source(
        files_in(folder, "movies.dat"),
        "::",
        film,
        "latin-1",
        {"first_genre": _FIRST_GENRE, "year": _YEAR},
    )
    if users := files_in(folder, "users.dat", required=False):
        person = ("user_id", "gender", "age", "occupation", "zip")
        return LogFiles(ratings, Source(users, "::", person), films)
    return LogFiles(replace(ratings, derived=dict(_NO_USERS)), items=films)


def _csv(folder: Path) -> LogFiles:
    item = {"item_id": "{movieId}"}
    return LogFiles(
        Source(files_in(folder, "ratings.csv"), derived={**item, **_NO_USERS}),
        items=Source(
            files_in(folder, "movies.csv"),
            derived={**item, "first_genre": _FIRST_GENRE, "year": _YEAR},
        ),
    )
