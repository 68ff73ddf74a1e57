"""RecTools' SASRec with a softmax loss. `race_sasrec` runs it, in an environment of its own.

It reads the training and validation events from a CSV file, and prints for each epoch the
seconds of training so far and the validation NDCG@10.
"""

import logging
import sys
import time

import numpy as np
import pandas as pd
from pytorch_lightning import seed_everything
from rectools.dataset import Dataset
from rectools.models import SASRecModel

PATIENCE = 3


def main(path: str) -> None:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    seed_everything(0, verbose=False)
    events = pd.read_csv(path)
    events = events.assign(weight=1.0, datetime=pd.to_datetime(events.index, unit="s"))
    dataset, truth = Dataset.construct(events[events.split == 0]), events[events.split == 1]
    # Nine in ten of Beauty's users have under 15 training events, and padding costs it time.
    model = SASRecModel(2, 2, 64, dropout_rate=0.5, session_max_len=15, loss="softmax", lr=3e-3)
    seconds, values = 0.0, list[float]()
    while not values or max(values) in values[-PATIENCE:]:
        started = time.perf_counter()
        model.fit_partial(dataset, min_epochs=1, max_epochs=1)
        seconds += time.perf_counter() - started
        top = model.recommend(truth.user_id, dataset, k=10, filter_viewed=True)
        ranks = top.merge(truth, on=["user_id", "item_id"])["rank"]
        values.append(float((1 / np.log2(1 + ranks)).sum() / len(truth)))
        print(seconds, values[-1], flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
