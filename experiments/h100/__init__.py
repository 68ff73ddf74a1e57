"""This package compiles the training for eight H100s, on a machine that has none.

The compiled programs show what each device would hold and exchange. docs/scale.md has the results.
cards.py describes the devices to XLA, program.py reads a compiled program, and __main__.py checks.
"""
