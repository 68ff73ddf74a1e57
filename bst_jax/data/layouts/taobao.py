"""Alibaba's two public Taobao logs."""

from dataclasses import replace

from bst_jax.data.layouts import own
from bst_jax.data.layouts.folders import files_in, given_folder, lacks_header
from bst_jax.data.reading.sources import LogFiles, Source, existing_path
from bst_jax.settings import DataSettings


def user_behavior(data: DataSettings) -> LogFiles:
    path = existing_path(data.path, "data.path")
    paths = files_in(path, "UserBehavior.csv") if path.is_dir() else (path,)
    return LogFiles(published_behavior(Source(paths), data))


def published_behavior(source: Source, data: DataSettings) -> Source:
    if not lacks_header(source.paths[0]):
        return source
    names = ("user_id", "item_id", "category", "behavior", "timestamp")
    # Copies are often cut off. The last line then has no time, and is dropped aloud.
    return replace(source, separator=",", names=names, short_lines=True)


def display_ads(data: DataSettings) -> LogFiles:
    """The publisher's three tables, or joined train, valid and test files."""
    folder = given_folder(data)
    if files_in(folder, "train*", required=False):
        return LogFiles(published_ads(own.split_files(data).events, data))
    return LogFiles(
        published_ads(Source(files_in(folder, "raw_sample.csv")), data),
        Source(files_in(folder, "user_profile.csv")),
        Source(files_in(folder, "ad_feature.csv")),
    )


def published_ads(source: Source, data: DataSettings) -> Source:
    return replace(source, derived={"userid": "{user}", "item_history": "{click_sequence}"})
