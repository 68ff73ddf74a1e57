"""This package compiles training, ranking and learning for eight H100s, without having any.

The compiled programs show what each device would hold and exchange. docs/scale.md has the results.
cards.py describes the devices to XLA, and compiling.py compiles a run's programs for them.
program.py reads a compiled program, checks.py judges them all, and __main__.py prints the results.
"""
