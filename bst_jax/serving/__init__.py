"""This package uses a finished run: it scores rows, ranks, recommends and observes new events.

Start with `trained.py`, whose `TrainedModel` is the public API. It holds a `SavedRun` (`saved.py`),
which is the run's config, its `Coder` and its `Scorer`. A table that a caller passes in is called
*given*, in contrast to the log that the run was trained on.

The way of a request, such as `rank` or `score`:

1. Read the cells as text. `plain.py` does so for small tables in memory, and `rows.py` for anything
   else, through DuckDB. `request.py` (`rank`, `explain`) and `streaming.py` (`score`) choose.
2. Turn the text into the run's integer codes, in `coder.py`.
3. Add each row's history, in `history.py`. It comes from the `KnownLog` or from a given log.
4. The family's `Scorer` gives the logits, and `input_warnings.py` reports what was unknown.

The way of `observe`:

1. `given_history.py` reads the events as a small store, just as it reads a given history. It leads
   through the other `given_*.py` modules.
2. `later_clicks.py` applies the clicks to impressions that the model knows already.
3. `known_log.py` returns a new `KnownLog` with the other events, which `merging.py` sorts in.
   `present.py` advances the model's clock, and `request_ids.py` prevents a leak.

Whole lists come from `recommending.py` and `similar_items.py`, with the help of
`catalogue.py`, `excluded.py`, `category_cap.py` and `details.py`. The commands check their
`--output` in `destination.py`, and write it in `output.py`.
"""
