"""Alibaba's two public Taobao logs."""

from dataclasses import replace

from ml_collections import ConfigDict

from bst_jax.data.layouts import own
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.sources import LogFiles, Source, existing_path


def user_behavior(data: ConfigDict) -> LogFiles:
    path = existing_path(data.path, "data.path")
    paths = files_in(path, "UserBehavior.csv") if path.is_dir() else (path,)
    names = ("user_id", "item_id", "category", "behavior", "timestamp")
    # Copies are often cut off. The last line then has no time, and is dropped aloud.
    return LogFiles(Source(paths, ",", names, short_lines=True))


def display_ads(data: ConfigDict) -> LogFiles:
    """The publisher's three tables, or joined train, valid and test files."""
    folder = given_folder(data)
    if files_in(folder, "train*.*", required=False):
        history = {"item_history": "{click_sequence}"}
        return LogFiles(replace(own.split_files(data).events, derived=dict(history)))
    return LogFiles(
        Source(files_in(folder, "raw_sample.csv"), derived={"userid": "{user}"}),
        Source(files_in(folder, "user_profile.csv")),
        Source(files_in(folder, "ad_feature.csv")),
    )
