"""This package writes a service's journal as a log that training reads.

The journal holds each accepted call's rows as they were sent, so one event may be there several
times and in several forms. `writing.write_log` takes these steps, in a scratch database:

1. `rows.py` reads each row as the model read it, and gives all rows one shape.
2. `repeats.py` merges the rows that are the same event.
3. `blanks.py` fills the cells that the model filled in by itself.
4. `lists.py` joins the items that came in one row, if the run's log had such lists.
5. `writing.py` writes the files, and says with which settings training reads them.

The *original log* is the files that the served run was trained on, which `original.py` finds. Its
rows may be written too. *Behaviour* is the events, such as page views, that only enter histories. A
log has up to three *files*: its events, its behaviour and its clicks.
"""
