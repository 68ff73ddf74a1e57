"""RecBole's atomic files: `.inter`, and perhaps `.user` and `.item`."""

from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source, existing_path
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings

# RecBole's data sets name the category in these ways. Of a list, the first value is taken.
FIRST_CATEGORY = tuple(
    f"split_part({{{name}}}, chr(31), 1)" for name in ("class", "genre", "genres", "categories")
)


def files(data: DataSettings) -> LogFiles:
    path = existing_path(data.path, "data.path")
    events = (path,) if path.suffix == ".inter" else files_in(given_folder(data), "*.inter")
    if len(events) > 1:
        raise UserError(f"{path} has several .inter files. Set data.path to one of them.")

    def side_table(suffix: str) -> Source | None:
        paths = (events[0].with_suffix(suffix),)
        source = Source(paths, "\t", derived={"category": FIRST_CATEGORY}, typed_header=True)
        return source if paths[0].exists() else None

    return LogFiles(
        Source(events, "\t", typed_header=True), side_table(".user"), side_table(".item")
    )
