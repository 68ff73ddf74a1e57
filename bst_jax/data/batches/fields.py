"""The fields of a batch: the store's, and those that derived features add to them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN, Batch
from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.store.events import EventStore


class Fields:
    def __init__(self, store: EventStore, derived: Sequence[DerivedFeature]) -> None:
        self._store = store
        self.item, self.user = (store.schema.fields_of(scope) for scope in ("item", "user"))
        self.by_feature = {feature: feature.fields() for feature in derived}
        self.derived: dict[str, Field] = {}
        for field in (field for fields in self.by_feature.values() for field in fields):
            if store.has(field.name) or field.name in self.derived:
                raise UserError(f"A derived feature's field cannot be named {field.name!r} too.")
            self.derived[field.name] = field

    def table_rows(self, field: str) -> int:
        return self.derived[field].rows if field in self.derived else self._store.table_rows(field)

    def first_table_rows(self, field: str) -> int:
        """In the first of a line of runs that train on. It decides scales and widths for all."""
        derived, first = self.derived.get(field), self._store.schema.generations[0]
        if derived and derived.role == "cross" and derived.parts:
            return min(derived.rows, FIRST_CODE + math.prod(first[part] for part in derived.parts))
        return derived.rows if derived else first[field]

    def blank_targets(
        self, codes: dict[str, np.ndarray], items: np.ndarray, time: np.ndarray
    ) -> Targets:
        """Targets of one time, which have no value in the fields that `codes` lacks."""
        store, count = self._store, len(items)
        blank = {field: np.full((count, 1), UNKNOWN, np.int32) for field in store.schema.fields}
        for feature in (feature for feature in store.features if feature.holds_lists):
            lists = store.field_lists(feature.field)
            blank[feature.field] = np.zeros((count, lists.shape[1]), lists.dtype)
            blank[feature.field][:, 0] = 0 if feature.is_vector else feature.code_of_empty_list
        return Targets(blank | codes, items, np.repeat(time, count))

    def with_derived(self, past: Past, targets: Targets) -> Batch:
        history, target = dict(past.codes), dict(targets.codes)
        for feature, fields in self.by_feature.items():
            own, earlier = feature.target_codes(targets, past), feature.history_codes(past)
            for field in fields:
                name = field.name
                codes = _checked(feature.target_codes, field, own.get(name))
                target[name] = codes.reshape(len(targets.items), -1)
                if field.role in ("token", "position", "raw"):
                    history[name] = _checked(
                        feature.history_codes, field, earlier.get(name), past.mask
                    )
                    if target[name].shape[1] > 1:
                        raise UserError(f"The token field {name!r} needs one code for each row.")
        return Batch(history, target, past.mask)


def _checked(
    method: Any, field: Field, codes: np.ndarray | None, mask: np.ndarray | bool = True
) -> np.ndarray:
    """The codes, with padding zeroed. A code past its table would silently read another row."""
    if codes is not None and (codes := np.asarray(codes) * mask).dtype.kind in "iu":  # noqa: SIM102
        if codes.min() >= 0 and codes.max() < field.rows:
            return codes.astype(np.int32, copy=False)
    raise UserError(
        f"{type(method.__self__).__name__}.{method.__name__} must give the field {field.name!r} "
        f"integer codes from 0 to {field.rows - 1}."
    )
