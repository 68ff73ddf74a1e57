"""Follows a loaded model's config, in which a caller may change how tables are read."""

from collections.abc import Collection
from dataclasses import replace
from itertools import chain
from operator import is_

from ml_collections import ConfigDict, FieldReference

from bst_jax.settings import DataSettings


class CurrentSettings:
    """`CurrentSettings` keep the `DataSettings` of a config for as long as its values are the same.

    Building them for each call would take a third of a small `rank`.
    """

    def __init__(self) -> None:
        self._latest: tuple[_Snapshot, DataSettings] | None = None

    def of(self, data: ConfigDict, spelling: str) -> DataSettings:
        """Returns the settings in a config's group `data`. `spelling` is always the run's."""
        latest = self._latest
        if latest is None or not latest[0].is_current(data):
            latest = (_Snapshot(data), replace(DataSettings.of(data), spelling=spelling))
            self._latest = latest
        return latest[1]


class _Snapshot:
    """A `_Snapshot` remembers which objects a group of keys held, at any depth."""

    def __init__(self, group: ConfigDict) -> None:
        self._group = group
        self._containers: list[Collection] = []
        self._references: list[FieldReference] = []
        self._watch(group)
        self._values = self._current_values()

    def is_current(self, group: ConfigDict) -> bool:
        """Returns whether this is the same group, with the same values."""
        values = self._current_values()
        has_same_keys = group is self._group and len(values) == len(self._values)
        return has_same_keys and all(map(is_, values, self._values))

    def _current_values(self) -> list:
        return [*chain(*self._containers), *map(FieldReference.get, self._references)]

    def _watch(self, value: object) -> None:
        if isinstance(value, ConfigDict):
            # This view follows the group's changes. Its public methods sort and resolve all the
            # keys in each call, which takes ten times as long as the whole comparison.
            values = vars(value)["_fields"].values()
            self._containers.append(values)
            for child in values:
                self._watch(child)
        elif isinstance(value, FieldReference):
            self._references.append(value)
        elif isinstance(value, list):
            self._containers.append(value)
