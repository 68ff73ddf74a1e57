"""A cell has one code: in the store, in a request by either reader, and in both exports."""

import json

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import load_config, load_dataset
from bst_jax.data.reading.spelling import data_frame_spelling, other_spellings
from bst_jax.data.store.coding import TextIndex
from bst_jax.exporting.onnx.graph import Graph
from bst_jax.exporting.onnx.raw import RawRequest
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.plain import PlainTable
from bst_jax.serving.rows import read_columns
from bst_jax.serving.saved import open_run
from tests.helpers import START, TINY, untrained_run, write_csv

KNOWN = ["a", "A b", "7", "007", "2.5", "1.10", "true", "caf\xe9", "2024-01-02", "-x", "\u4e2d"]
RESPELT = ["7.0", "2.50", "1.1", "TRUE", "cafe\u0301", "2024-01-02 00:00:00", "'-x", "A\xa0b"]
OTHERS = ["", "NA", "null", "b", "07", "2.51", "false"]
SPACES = st.sampled_from(["", "", " ", "\xa0", "\u3000"])
WORDS = st.builds("{}{}{}".format, SPACES, st.sampled_from(KNOWN + RESPELT + OTHERS), SPACES)
NUMBERS = st.none() | st.integers(-2, 45).map(lambda n: n / 4) | st.floats(-1, 12)
CELLS = st.tuples(WORDS, st.lists(WORDS, max_size=3), NUMBERS)
FIELDS = {"word": "feature_0", "words": "feature_1", "number": "feature_2"}
OPTIONS = TINY | {
    "data.features.context": "word:categorical,words:multi,number:numeric",
    "data.split.valid_start": str(START + 80),
    "data.split.test_start": str(START + 90),
}


def rows_of(cells, first=0):
    return [
        {"user_id": "u", "item_id": f"i{at % 3}", "timestamp": START + at, "label": at % 2}
        | {"word": word, "words": "|".join(words), "number": number}
        for at, (word, words, number) in enumerate(cells, first)
    ]


TRAINED = rows_of((KNOWN[n % 11], [KNOWN[n % 7], KNOWN[n % 11]], n % 40 / 4) for n in range(92))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The run's coder, an ONNX session for each field's codes, and the JAX export's folder."""
    folder = tmp_path_factory.mktemp("coding")
    untrained_run(load_config("log.py", OPTIONS), folder / "run", events=TRAINED)
    run, graph = open_run(folder / "run"), Graph()
    shared = RawRequest(graph, run.coder).shared
    model = graph.model({f: shared[f].astype(np.float32) for f in FIELDS.values()}, (1, None))
    write_jax(run, folder / "jax")
    return run.coder, onnxruntime.InferenceSession(model.SerializeToString()), folder


def plain(codes):
    return [[int(code) for code in row if code] for row in codes]


@settings(max_examples=6)
@given(st.lists(CELLS, min_size=30, max_size=30))
def test_every_path_gives_a_cell_the_same_code(exported, cells):
    (coder, session, folder), rows = exported, rows_of(cells, len(TRAINED))
    store = load_dataset(load_config("log.py", OPTIONS), events=TRAINED + rows).store
    requests = [
        PlainTable(coder, rows, "rows").features(coder.features, need_context=True),
        read_columns(coder, write_csv(folder / "rows.csv", rows), "rows", "item")[1],
    ]
    inputs = (
        {"word": np.array([word], object), "words": np.array([words or [""]], object)}
        | {"number": np.array([number], float)}
        for word, words, number in cells
    )
    by_onnx = zip(*(session.run(None, own) for own in inputs), strict=True)
    for feature, of_onnx in zip(coder.features, by_onnx, strict=True):
        stored = plain(store.target_codes(feature.field, len(TRAINED) + np.arange(len(rows))))
        assert [plain(codes)[0] for codes in of_onnx] == stored
        for columns in requests:
            assert plain(coder.feature_codes(feature, columns)) == stored

    table = dict(
        zip(*pq.read_table(folder / "jax/feature_0.parquet").to_pydict().values(), strict=True)
    )
    edges = json.loads((folder / "jax/inputs.json").read_text())["fields"]["feature_2"]["edges"]
    for at, (word, _, number) in enumerate(cells, len(TRAINED)):
        if word.strip() not in ("2.50", "A\xa0b"):  # Its client strips spaces and zeros itself.
            assert table.get(word.strip(), 1) == store.codes("feature_0", np.array(at))
        bucket = 1 if number is None else 2 + sum(edge <= number for edge in edges)
        assert bucket == store.arrays["feature_2"][at]


def test_a_held_out_cell_finds_the_value_that_a_data_frame_has_respelt():
    rows = rows_of([(word, [], 0) for word in RESPELT], len(TRAINED))
    store = load_dataset(load_config("log.py", OPTIONS), events=TRAINED + rows).store
    values = store.tables["feature_0"]["value"].to_pylist()
    codes = store.codes("feature_0", np.arange(len(TRAINED), store.event_count))
    found = [values[code - 2] for code in codes if code > 1]
    assert found == ["7", "2.5", "1.10", "true", "caf\xe9", "2024-01-02", "-x", "A b"]


@given(st.lists(st.from_regex(r"-?[0-2]{1,3}(\.[05]{1,2})?|[19]{15,17}|true", fullmatch=True)))
def test_the_listed_spellings_are_those_that_a_lookup_finds(values):
    values = list(dict.fromkeys(values))
    index = TextIndex(pa.chunked_array([values], pa.string()))
    normal_forms = [data_frame_spelling(value) for value in values]
    texts = values + normal_forms + [t for form in normal_forms for t in other_spellings(form)]
    assert index.spellings() == dict(zip(texts, index.lookup(texts).tolist(), strict=True))
