"""A *field* is one named array of integer codes in a batch, such as "item" or "gap".

Some fields are stored with the events, and derived features compute the others from those.

A *code* is a row of the field's embedding table. A *target* is the item that an example scores,
with its user and context. A derived field's *role* says where the model reads it (see
`derived/interface.py`).
"""

import math
from collections.abc import Sequence

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN, Batch
from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.store.events import EventStore

# A derived field with one of these roles has a code for each event of the history too.
_ROLES_IN_HISTORY = ("token", "position", "raw")


class Fields:
    """`Fields` know the stored and the derived fields of a batch, and compute the derived ones.

    Attributes:
        item: The stored fields that describe the item.
        user: The stored fields that describe the user.
        by_feature: The fields that each derived feature adds.
        derived: The same derived fields, by name.
    """

    def __init__(self, store: EventStore, derived: Sequence[DerivedFeature]) -> None:
        self._store = store
        self.item = store.schema.fields_of("item")
        self.user = store.schema.fields_of("user")
        self.by_feature = {feature: feature.fields() for feature in derived}
        self.derived: dict[str, Field] = {}
        for fields in self.by_feature.values():
            for field in fields:
                if store.has(field.name) or field.name in self.derived:
                    raise UserError(
                        f"A derived feature's field cannot be named {field.name!r} too."
                    )
                self.derived[field.name] = field

    def table_rows(self, field: str) -> int:
        """Returns the number of rows of the field's embedding table."""
        if field in self.derived:
            return self.derived[field].rows
        return self._store.table_rows(field)

    def original_table_rows(self, field: str) -> int:
        """Returns the number of rows that the field's table had before any update of the model.

        An update continues from an earlier run's weights, and its tables grow with the new ids.
        Their widths and scales must stay the same, so those follow from the first run's sizes.
        """
        original_rows = self._store.schema.generations[0]
        derived = self.derived.get(field)
        if derived is None:
            return original_rows[field]
        if derived.role == "cross" and derived.parts:
            combinations = math.prod(original_rows[part] for part in derived.parts)
            return min(derived.rows, FIRST_CODE + combinations)
        return derived.rows

    def blank_targets(
        self, codes: dict[str, np.ndarray], items: np.ndarray, time: np.ndarray
    ) -> Targets:
        """Returns targets at one time, with missing values in every stored field not in `codes`."""
        store = self._store
        count = len(items)
        blank = {field: np.full((count, 1), UNKNOWN, np.int32) for field in store.schema.fields}
        for feature in store.features:
            if not feature.holds_lists:
                continue
            stored_lists = store.field_lists(feature.field)
            empty_lists = np.zeros((count, stored_lists.shape[1]), stored_lists.dtype)
            if not feature.is_vector:
                empty_lists[:, 0] = feature.code_of_empty_list
            blank[feature.field] = empty_lists
        return Targets(blank | codes, items, np.repeat(time, count))

    def with_derived(self, history: Past, targets: Targets, targets_per_history: int = 1) -> Batch:
        """Returns the batch of the stored fields and of those that the derived features compute."""
        history_codes = dict(history.codes)
        target_codes = dict(targets.codes)
        # A feature may compare each target with the history in its own row.
        by_target = history.repeated(targets_per_history) if targets_per_history > 1 else history
        for feature, fields in self.by_feature.items():
            derived_for_targets = feature.target_codes(targets, by_target)
            derived_for_history = feature.history_codes(history)
            for field in fields:
                name = field.name
                codes = _checked_codes(derived_for_targets, field, feature, "target_codes")
                target_codes[name] = codes.reshape(len(targets.items), -1)
                if field.role not in _ROLES_IN_HISTORY:
                    continue
                history_codes[name] = _checked_codes(
                    derived_for_history, field, feature, "history_codes", history.mask
                )
                if target_codes[name].shape[1] > 1:
                    raise UserError(f"The token field {name!r} needs one code for each row.")
        return Batch(history_codes, target_codes, history.mask)


def _checked_codes(
    codes_by_field: dict[str, np.ndarray],
    field: Field,
    feature: DerivedFeature,
    method_name: str,
    mask: np.ndarray | None = None,
) -> np.ndarray:
    """Returns a field's codes from what a feature's method returned, with the padding zeroed.

    The codes are checked here, since on a device a code beyond its table would silently read
    another row.
    """
    codes = codes_by_field.get(field.name)
    if codes is not None:
        codes = np.asarray(codes) if mask is None else np.asarray(codes) * mask
        if codes.dtype.kind in "iu" and codes.min() >= 0 and codes.max() < field.rows:
            return codes.astype(np.int32, copy=False)
    raise UserError(
        f"{type(feature).__name__}.{method_name} must give the field {field.name!r} "
        f"integer codes from 0 to {field.rows - 1}."
    )
