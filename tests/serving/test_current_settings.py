"""A loaded model's settings are kept between calls, and follow any change of its config."""

from dataclasses import replace

import pytest
from ml_collections import ConfigDict

from bst_jax.serving.current_settings import CurrentSettings
from bst_jax.settings import DataSettings
from tests.helpers import log_config

CHANGES = {
    "encoding": "latin-1",
    "missing_values": ("?",),
    "columns.user": "customer",
    "label.threshold": 4.0,
    "outcome_delay": 5.0,
}


@pytest.mark.parametrize("key", CHANGES)
def test_the_settings_are_built_again_only_after_a_change(key):
    data = log_config("log.csv").data
    settings = CurrentSettings()
    before = settings.of(data, "as_written")
    assert settings.of(data, "as_written") is before
    data.update_from_flattened_dict({key: CHANGES[key]})
    after = settings.of(data, "as_written")
    assert after == replace(DataSettings.of(data), spelling="as_written") != before
    assert settings.of(data, "as_written") is after


def test_a_group_that_has_replaced_an_equal_one_is_followed():
    data = log_config("log.csv").data
    settings = CurrentSettings()
    settings.of(data, "composed")
    data.columns = ConfigDict(data.columns.to_dict())
    settings.of(data, "composed")
    data.columns.user = "customer"
    assert settings.of(data, "composed").columns.user == "customer"
