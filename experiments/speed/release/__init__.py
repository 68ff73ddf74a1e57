"""This package times this checkout against an earlier commit, on real logs.

Each of the two is a *side*. A *task* is a generator that does some work on one side, and yields a
*figure* for each measurement. The two sides' generators are advanced in turns, so a change in the
machine's load affects both.

    __main__.py   runs the tasks, and prints the table
    plan.py       lists the tasks, with their logs and recipes
    tasks.py      says how each kind of work is timed
    logs.py       reads the real logs, and writes the files that the tasks use
    sides.py      runs commands and probes on one side's code
    results.py    takes the turns, and pools the figures into the table's rows
    probes/       has the code that times calls inside a side's process
"""
