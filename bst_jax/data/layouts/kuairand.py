"""This is the layout of KuaiRand, Kuaishou's log of short videos.

It reads the standard logs, of the videos that Kuaishou's recommender chose, with the tables of
users and of videos. It does not read `log_random_*.csv`, the log of videos that were shown at
random.
"""

from bst_jax.data.layouts.downloads import Archive, downloaded
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

ARCHIVE = Archive(
    "https://zenodo.org/records/10439422/files/KuaiRand-Pure.tar.gz",
    "md5:0820331067a3784d9691136f772b35a7",
)


def files(data: DataSettings) -> LogFiles:
    """Returns the files in `data.path`. If that is not set, KuaiRand-Pure is downloaded."""
    folder = given_folder(data) if data.path else downloaded(ARCHIVE, data.cache_dir)
    videos = files_in(folder, "video_features_basic_*.csv")
    return LogFiles(
        events=Source(files_in(folder, "log_standard_*.csv")),
        users=Source(files_in(folder, "user_features_*.csv")),
        # A video's tags are written like `39,68`. The reader puts the column `tag` in for `{tag}`.
        items=Source(videos, derived={"first_tag": "split_part({tag}, ',', 1)"}),
    )
