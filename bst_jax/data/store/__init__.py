"""This package turns a log that has been read into an event store, and opens such stores.

Start with `events.py`, which says what a store holds. `prepare.py` shows how one is built: the
events are split, integer-coded, sorted and indexed.
"""
