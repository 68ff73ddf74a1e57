"""Every id and categorical value has a number, and can get its code later."""

from dataclasses import replace

import numpy as np
import pytest

from bst_jax import load_config
from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.data.store.events import EventStore, first_number
from bst_jax.data.store.prepare import prepare_tables
from tests.helpers import START, TINY, settings_of

FEATURES = {"data.features.context": "word:categorical,words:multi", "data.min_count": 2}
DATA = settings_of(load_config("log.py", TINY | FEATURES))


def events(start, stop):
    """One user's events. Each has a word of its own, and the other values change every 50."""
    return [
        {"user_id": "u", "item_id": f"i{at % 2}-{at // 50}", "timestamp": START + at}
        | {"label": at % 2, "word": f"w{at // 50}", "words": f"a{at // 50}|only{at}"}
        for at in range(start, stop)
    ]


@pytest.fixture(scope="module")
def store():
    return prepare_tables(DATA, {"path": events(0, 110)})


def texts(store, field):
    values = np.array([None] * first_number(field) + store.field_texts(field).to_pylist())
    return values[store.value_numbers(field, np.arange(store.event_count))].tolist()


def test_a_value_without_a_code_keeps_its_text(store):
    rows = np.arange(store.event_count)
    assert store.vocabulary_fields == ["user", "item", "feature_0", "feature_1"]
    assert texts(store, "feature_0") == [event["word"] for event in events(0, 110)]
    assert texts(store, "feature_1") == [event["words"].split("|") for event in events(0, 110)]
    assert store.codes("feature_0", rows).tolist() == [2] * 50 + [3] * 50 + [UNKNOWN] * 10
    assert (store.codes("feature_1", rows)[:, 1] == UNKNOWN).all()
    assert store.id_codes("feature_0").tolist() == [PADDING, UNKNOWN, 2, 3, UNKNOWN]
    assert store.table_rows("feature_1") == store.first_free_code("feature_1") == FIRST_CODE + 2


@pytest.mark.parametrize("field", ["item", "feature_0", "feature_1"])
def test_a_code_that_is_given_later_shows_in_the_events(store, field):
    last_row = np.array([store.event_count - 1])
    number = store.value_numbers(field, last_row).item(0)
    code = store.first_free_code(field)
    codes = store.id_codes(field).copy()
    grown = store.with_codes(field, codes)
    codes[number] = code
    assert grown.codes(field, last_row).item(0) == code
    assert grown.first_free_code(field) == code + 1
    assert grown.with_codes(field, codes).coded_values(field)["code"].to_pylist()[-1] == code
    assert store.codes(field, last_row).item(0) == UNKNOWN


def test_an_update_may_leave_the_codes_and_the_sizes_as_they_are(store):
    updated = prepare_tables(DATA, {"path": events(110, 190)}, store, gives_new_codes=False)
    assert updated.schema.generations == store.schema.generations
    assert texts(updated, "feature_1") == [event["words"].split("|") for event in events(0, 190)]
    for field in store.vocabulary_fields:
        assert updated.coded_values(field).to_pydict() == store.coded_values(field).to_pydict()


@pytest.mark.parametrize(("spare_rows", "generations"), [(0, 2), (9, 1)])
def test_new_codes_take_the_spare_rows_first(store, spare_rows, generations):
    fields = {
        name: replace(info, rows=info.rows + spare_rows)
        for name, info in store.schema.fields.items()
    }
    parent = EventStore(store.folder, replace(store.schema, fields=fields))
    # The cache knows a parent by its files, so each case needs a log of its own.
    updated = prepare_tables(DATA, {"path": events(110, 190 + spare_rows)}, parent)
    assert updated.id_codes("feature_0").tolist() == [PADDING, UNKNOWN, 2, 3, 4, 5]
    assert updated.table_rows("feature_0") == max(6, 4 + spare_rows)
    assert len(updated.schema.generations) == generations
