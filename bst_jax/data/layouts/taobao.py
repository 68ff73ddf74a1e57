"""These are the layouts of Alibaba's two public Taobao logs.

UserBehavior has users' views, favourites, carts and purchases, without any impressions. The log of
display ads has impressions with their clicks, and tables of the users and of the ads.
"""

from dataclasses import replace

from bst_jax.data.layouts import custom
from bst_jax.data.layouts.folders import files_in, given_folder, lacks_header
from bst_jax.data.reading.sources import LogFiles, Source, training_data_path
from bst_jax.settings import DataSettings

_BEHAVIOR_COLUMNS = ("user_id", "item_id", "category", "behavior", "timestamp")


def user_behavior(data: DataSettings) -> LogFiles:
    """Returns the UserBehavior log. `data.path` is its file, or the folder that holds it."""
    path = training_data_path(data.path, "data.path")
    paths = files_in(path, "UserBehavior.csv") if path.is_dir() else (path,)
    return LogFiles(describe_behavior(Source(paths), data))


def describe_behavior(source: Source, data: DataSettings) -> Source:
    """Names the columns of a UserBehavior file, unless it is a copy that was given a header."""
    if not lacks_header(source.paths[0]):
        return source
    # Copies are often cut off. The last line then has no time, and is dropped with a warning.
    return replace(source, separator=",", names=_BEHAVIOR_COLUMNS, short_lines=True)


def display_ads(data: DataSettings) -> LogFiles:
    """Returns the publisher's three tables of ads, or else joined train, valid and test files."""
    folder = given_folder(data)
    if files_in(folder, "train*", required=False):
        return LogFiles(describe_ads(custom.split_files(data).events, data))
    return LogFiles(
        events=describe_ads(Source(files_in(folder, "raw_sample.csv")), data),
        users=Source(files_in(folder, "user_profile.csv")),
        items=Source(files_in(folder, "ad_feature.csv")),
    )


def describe_ads(source: Source, data: DataSettings) -> Source:
    """Returns a source of ad impressions with one set of column names, whichever form it has.

    The publisher's events call the user `user`, and its table of users `userid`. The joined files
    bring ready-made histories: each row lists its user's earlier clicks in `click_sequence`. In the
    formulas, `{user}` stands for the file's column `user`.
    """
    return replace(source, derived={"userid": "{user}", "item_history": "{click_sequence}"})
