"""A numeric feature also reaches the MLP as one number."""

import numpy as np
import pytest

from bst_jax import build_model, load_config, load_dataset
from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.model.quantiles import Quantile
from tests.helpers import TIMELINE, random_events


def test_the_buckets_are_spread_evenly_and_a_blank_lies_in_the_middle():
    codes = np.array([UNKNOWN, *(FIRST_CODE + np.arange(5))])[:, None]
    numbers = Quantile("price", buckets=5, scale=4).apply({}, codes)
    assert numbers[:, 0].tolist() == pytest.approx([0, -4, -2, 0, 2, 4])


def test_only_a_number_that_varies_gets_one():
    events = [
        event | {"price": at % 7, "tax": 3, "size": at % 2}
        for at, event in enumerate(random_events())
    ]
    features = {"data.features.context": "price:numeric,tax:numeric,size:categorical"}
    config = load_config("log.py:timeline", TIMELINE | features)
    model = build_model(config, load_dataset(config, events=events))
    quantiles = [part for _, part in model.additions if isinstance(part, Quantile)]
    assert [part.buckets for part in quantiles] == [7]
