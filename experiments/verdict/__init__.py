"""This package judges the paper's two claims, on each log and pooled over the logs.

The claims are that one block is best, and that BST beats its baselines in the paper's order.
experiments/results/run.sh has the plan, and runs the sweeps that are judged.
"""
