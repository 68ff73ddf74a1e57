"""This package runs an experiment's trials, and turns the finished ones into results.

An experiment says which config keys to vary. A sweep is one experiment run in one folder.
`trials.py` defines the other terms: setting, group, candidate, trial and task.

The way through the package is `planning.py`, which lists the trials, then `runner.py` and
`worker.py`, which train the missing ones, and then `results.py`, which compares them.
"""
