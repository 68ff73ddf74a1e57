"""KuaiRand's standard logs, with their user and video tables."""

from bst_jax.data.layouts.downloads import Archive, downloaded
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

ARCHIVE = Archive(
    "https://zenodo.org/records/10439422/files/KuaiRand-Pure.tar.gz",
    "md5:0820331067a3784d9691136f772b35a7",
)


def files(data: DataSettings) -> LogFiles:
    folder = given_folder(data) if data.path else downloaded(ARCHIVE, data.cache_dir)
    videos = files_in(folder, "video_features_basic_*.csv")
    return LogFiles(
        Source(files_in(folder, "log_standard_*.csv")),
        Source(files_in(folder, "user_features_*.csv")),
        Source(videos, derived={"first_tag": "split_part({tag}, ',', 1)"}),
    )
