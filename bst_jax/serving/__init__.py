"""This package uses a finished run: it scores rows, ranks, recommends and observes new events.

Start with `trained.py`, whose `TrainedModel` is the public API. It holds a `SavedRun` (`saved.py`),
which has the run's config, its `Coder` (from text to codes) and its `Scorer` (from codes to
logits). These terms recur:

- A *given* table is one that a caller passes in, as opposed to the log that the run trained on.
- A *store* (`EventStore`) is a log as arrays of numbers, sorted by user and time.
- The *known log* (`KnownLog`) is the run's store plus the events that `observe` has added since.
- A value's *code* is its row in an embedding table.

A call such as `rank` or `score` takes these steps:

1. Read the cells as text. `plain.py` does so for small tables in memory, `large_table.py` for large
   ones to score, and `rows.py` for anything else, through DuckDB. `request.py` (`rank`, `explain`)
   and `streaming.py` (`score`) choose. A long column is kept as `encoded_texts.py` describes.
2. Turn the text into the run's integer codes, in `coder.py`.
3. Add each row's history, in `history.py`. It comes from the known log or from a given log.
4. Compute the logits with the run's `Scorer`. `input_warnings.py` reports the unknown values.

A call of `observe` takes these:

1. `given_history.py` reads the events into a store of their own, just as it reads a given history.
   The other `given_*.py` modules are its steps.
2. `event_ids.py` leaves out the events whose `event_id` is known.
3. `numbering.py` enters their features' new values in the known log's vocabularies.
4. `merging/` joins them with the known events of their users, by training's rules.
5. `known_log.py` returns a new `KnownLog`, which keeps those users in `recent_events.py`.
   `present.py` advances the time that the model takes for now.

`learning.py` trains on the observed examples, `dropping.py` expires events and forgets users, and
`listing.py` shows a user's events. `request_ids.py` keeps what a request caused, such as the page
view after its click, out of that request's history. `candidate_rules.py` applies `exclude` and
`cap` in `rank`.

Whole lists come from `recommending.py` and `similar_items.py`, with the help of
`catalogue.py`, `excluded.py`, `category_cap.py` and `details.py`. The commands check their
`--output` in `destination.py`, and write it in `output.py`.
"""
