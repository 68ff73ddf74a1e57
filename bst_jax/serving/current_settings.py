"""Follows a loaded model's config, in which a caller may change how tables are read."""

from dataclasses import replace

from ml_collections import ConfigDict, FieldReference

from bst_jax.settings import DataSettings


class CurrentSettings:
    """`CurrentSettings` keep the `DataSettings` of a config for as long as its values are the same.

    Building them for each call would take a third of a small `rank`.
    """

    def __init__(self) -> None:
        self._latest: tuple[list, DataSettings] | None = None

    def of(self, data: ConfigDict, spelling: str) -> DataSettings:
        """Returns the settings in a config's group `data`, with the run's `spelling`."""
        values = [spelling, *_values(data)]
        latest = self._latest
        if latest is None or latest[0] != values:
            latest = (values, replace(DataSettings.of(data), spelling=spelling))
            self._latest = latest
        return latest[1]


def _values(group: ConfigDict) -> list:
    """Returns a copy of all the values in a group of keys."""
    return [
        _COPIERS[type(value)](value) if type(value) in _COPIERS else value
        for _, value in group.items(preserve_field_references=True)
    ]


# The values of these types can change in place.
_COPIERS: dict = {ConfigDict: _values, FieldReference: FieldReference.get, list: list}
