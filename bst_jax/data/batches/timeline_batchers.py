"""What the timeline and next-item models need of their batches."""

import numpy as np

from bst_jax.core.batch import REPEATS
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Targets
from bst_jax.data.store.repeats import Repeats


class TimelineBatcher(Batcher):
    @property
    def fills_windows(self) -> bool:  # type: ignore[override]
        """An event must have the same codes in every history that holds it."""
        return not self.ready_made and not any(f.relates_past_to_target for f in self.derived)


class NextItemBatcher(TimelineBatcher):
    """All of an item's features are in its token, and a target says how the user had it before."""

    @property
    def reads_labels(self) -> bool:
        return self.store.labelled

    def related(self, targets: Targets, rows: np.ndarray) -> Targets:
        users = self.store["user"].take(rows)
        return self.related_to(targets, users, targets.items, self.stops_of(rows))

    def related_to(
        self, targets: Targets, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> Targets:
        described = Repeats(self.store, users).describe(users, items, stops)
        return targets._replace(codes=targets.codes | {REPEATS: described})

    def _tokens(self) -> set[str]:
        return super()._tokens() | self.item_fields
