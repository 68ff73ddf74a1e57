"""A *probe* times calls inside a process that has one side's `bst_jax`.

It is a file with a generator `figures`, which yields a title, a value and a unit for each
measurement. runner.py runs it. A probe may use only names that both sides have, and it cannot
import from `experiments`, since that would be the side's copy.
"""
