"""Opens the histories of a call, which come from the known log or from a log that is given.

The *known log* is the run's log plus the observed events. A *given log* is the `history` argument
of a method, or the table passed to `observe`. `coded_log` turns that into an `EventStore` of its
own, whose features have the run's codes. It takes two steps, each with a fast and a general form:

                    a small table of plain values       anything else
    read the rows   given_plain_log.read_plain_log      given_log.read_log, through DuckDB
    code and sort   given_store.store_in_memory         given_store.store_on_disk

Several functions take an `owner`, the user whom a log without a user column belongs to. It is None
if the log must name its users, and "" for a request that names no user.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.reading.reader import reading
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EventStore
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_log import read_log
from bst_jax.serving.given_plain_log import read_plain_log
from bst_jax.serving.given_store import store_in_memory, store_on_disk
from bst_jax.serving.history import HistorySource, LogHistory, RowHistory
from bst_jax.serving.present import refuse_far_future


@contextmanager
def open_history(
    coder: Coder,
    given: Any,
    owner: str | None = None,
    name: str = "history",
    users: Texts | None = None,
) -> Iterator[HistorySource]:
    """Yields the source of a call's histories.

    If the run trained on ready-made histories, each row lists its own. Otherwise see `open_log`.
    """
    histories = coder.batcher.histories
    if given is None and isinstance(histories, ReadyMadeHistories):
        yield RowHistory(coder, histories)
    else:
        with open_log(coder, given, owner, name, users) as log_history:
            yield log_history


@contextmanager
def open_log(
    coder: Coder,
    given: Any,
    owner: str | None = None,
    name: str = "history",
    users: Texts | None = None,
) -> Iterator[LogHistory]:
    """Yields the histories in the `given` log, or in the known log if that is None.

    If the caller asks only about the owner or about some `users`, no other history is prepared.
    """
    remedy = "Give no history log: `rank` and `score` take ready-made histories from each row."
    histories = coder.batcher.histories.require_events(remedy)
    known = coder.known
    if given is None:
        yield LogHistory.in_known_log(coder, histories, users if owner is None else [owner])
        return
    with coded_log(coder, given, owner, name) as store:
        if store is None:
            yield LogHistory(coder, histories, None, coder.vocabularies["item"], known)
            return
        # The live counts say how each item is doing with all users, which a log of one user
        # cannot tell.
        if coder.has_live_counts and store.user_count > 1:
            known = known.with_counts_from(store)
        user_index = TextIndex(store.user_ids)
        item_index = TextIndex(store.item_ids)
        yield LogHistory(coder, histories.for_store(store), user_index, item_index, known)


@contextmanager
def coded_log(
    coder: Coder,
    given: Any,
    owner: str | None,
    name: str,
    are_clicks: bool = False,
) -> Iterator[EventStore | None]:
    """Yields a given log as a store in the run's codes, or None if it has no events.

    The store is valid only inside the block, since it may lie in temporary files. If the coder
    `is_observing`, the store's features are still text, as `given_features.py` describes.

    Args:
        coder: The coder of this call.
        given: A table, or a table's path.
        owner: The user of a log without a user column.
        name: What messages call the table.
        are_clicks: Whether it is a table of clicks, like the run's `data.clicks_path`.
    """
    is_empty = (isinstance(given, list) and not given) or getattr(given, "shape", None) == (0, 0)
    if is_empty:
        yield None
        return
    with ExitStack() as stack:
        store: EventStore | None
        plain_log = read_plain_log(coder, given, name, owner, are_clicks)
        if plain_log is not None:
            store = store_in_memory(coder, plain_log.columns, plain_log.arrays)
        else:
            reader = stack.enter_context(reading(coder.data, name))
            log = read_log(reader, coder, given, name, owner, are_clicks)
            store = None if log is None else store_on_disk(reader, coder, log)
        if store is not None:
            refuse_far_future(store, coder.known.schema.known_until, name)
        yield store
