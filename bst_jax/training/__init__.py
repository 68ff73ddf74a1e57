"""This package holds the training step, the devices that run it, and the loop around it.

Start with `step.py`, which is one step of training. `trainer.py` feeds a data set to the compiled
steps, and `loop.py` trains to the end, with validations and checkpoints.
"""
