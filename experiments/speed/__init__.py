"""This package is the speed benchmark, whose results docs/speed.md reports.

It times our whole training loop against the bare training step of a *peer*, which is torch-rechub's
BST. Each of the two is called a *side*.

    __main__.py   lists the rows, times them and prints the table
    workload.py   describes one row's work, and generates the logs
    ours.py       does that work with bst_jax, with the public calls in calls.py
    peer.py       does it with torch-rechub
    worker.py     runs one side in a separate process
    release/      is a second command, which times this checkout against an earlier commit
"""
