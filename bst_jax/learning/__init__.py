"""This package lets a trained model go on learning from newer events, in the order of time.

Log time is cut into *periods*. After each period comes a *round*, in which the model learns once
from every example whose label is known by then. A *replay* also scores each period before its
round, so every row measures a model that has not seen it (progressive validation).

A run's refit, an update and `TrainedModel.learn` all use this one mechanism.

    plan.py            how often, how fast and in which batches a model learns
    periods.py         which examples each round takes
    optimizer.py       how far a step moves the weights
    steps.py           the compiled functions
    guard.py           when learning has done harm
    state.py           all that one round hands to the next
    stored.py          that state in a run's folder
    learner.py         a round
    replay.py          many rounds, with scoring and checkpoints
    rates.py           the choice of the learning rate, by trial replays
    split_replays.py   the replays of a log's splits, one after another
"""
