"""Which files make up a log: the user's own, or a publisher's. A new data set is one function."""

from collections.abc import Callable

from ml_collections import ConfigDict

from bst_jax.data.layouts import amazon, kuairand, movielens, own, recbole, shop, taobao, tfds
from bst_jax.data.sources import LogFiles
from bst_jax.errors import UserError

LAYOUTS: dict[str, Callable[[ConfigDict], LogFiles]] = {
    "log": own.log,
    "split_files": own.split_files,
    "shop": shop.files,
    "amazon": amazon.files,
    "kuairand": kuairand.files,
    "movielens": movielens.files,
    "recbole": recbole.files,
    "taobao": taobao.user_behavior,
    "taobao_ads": taobao.display_ads,
    "tfds": tfds.files,
}


def find_files(data: ConfigDict) -> LogFiles:
    if data.layout not in LAYOUTS:
        raise UserError(f"data.layout cannot be {data.layout!r}. Use one of: {', '.join(LAYOUTS)}.")
    return own.with_side_tables(LAYOUTS[data.layout](data), data)
