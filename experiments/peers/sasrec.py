"""This script trains RecTools' SASRec with a softmax loss, as the peer of race_sasrec.py.

It runs in another Python environment, so it imports nothing of bst_jax. Its argument is a CSV file
of events, in each user's order of time, whose `split` is 0 for training and 1 for validation. After
each epoch it prints the seconds of training so far, and the validation NDCG@10.
"""

import logging
import sys
import time

import numpy as np
import pandas as pd
from pytorch_lightning import seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

PATIENCE = 3  # It stops after this many epochs without a new best.


def main(path: str) -> None:
    """Trains on the events in this file until validation stops improving."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    seed_everything(0, verbose=False)
    events = pd.read_csv(path)
    # Only the events' order matters, so a row's number serves as its time.
    events = events.assign(weight=1.0, datetime=pd.to_datetime(events.index, unit="s"))
    dataset = Dataset.construct(events[events.split == 0])
    truth = events[events.split == 1]

    # Nine in ten of Beauty's users have under 15 training events, and padding costs it time.
    model = SASRecModel(2, 2, 64, dropout_rate=0.5, session_max_len=15, loss="softmax", lr=3e-3)
    seconds = 0.0
    values: list[float] = []
    while not values or max(values) in values[-PATIENCE:]:
        start_time = time.perf_counter()
        model.fit_partial(dataset, min_epochs=1, max_epochs=1)
        seconds += time.perf_counter() - start_time

        top = model.recommend(truth.user_id, dataset, k=10, filter_viewed=True)
        ranks = top.merge(truth, on=["user_id", "item_id"])["rank"]
        # Each user has one validation item, so the NDCG is its discount, or 0 if it is not listed.
        values.append(float((1 / np.log2(1 + ranks)).sum() / len(truth)))
        print(seconds, values[-1], flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
