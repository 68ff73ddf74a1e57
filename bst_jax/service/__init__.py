"""This package runs a trained model as an HTTP service, which keeps what it has been told.

These modules hold the model and its state, and know nothing of HTTP:

    live.py        `LiveModel`, which observes, learns, forgets and changes runs while it serves
    chores.py      the thread that does its background work
    warm_up.py     compiling a model's code before any request needs it
    internals.py   what the service needs of a model beyond its public methods
    state.py       the state's folder, with its lock and its snapshots
    journal.py     the database of all that was observed
"""
