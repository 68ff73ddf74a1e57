"""BST and the paper's baselines, as Flax modules that know no file and no config.

Array names end in their shape:
    B batch, L history events, T tokens (L + 1, the target last), Q queries,
    D token width, H heads, E head width, K values of a feature, F any other width.
"""
