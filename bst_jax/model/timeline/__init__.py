"""This package is the timeline model, which encodes a user's events once for many examples.

BST encodes the history anew for each target, since its tokens all attend to the target. Here the
attention is causal: an event sees only earlier events, and nothing sees a target. So one pass over
the events serves every target among them. The design follows HSTU (Zhai et al., arXiv 2402.17152).

A *window* is a run of consecutive events, of one user or of several. Each event has one *slot* in
it. A *candidate* is a target that is scored against the events of its window that came before it.
A batch in which each row has its own history is the special case of one window for each row.
A `Timeline` holds a batch's windows and candidates, and is the encoder's input.

    inputs.py      cuts a batch into windows, and works out which events each candidate sees
    attention.py   the attention's weights
    block.py       one block
    stack.py       several blocks, which the next-item model uses too
    encoder.py     the encoder around the blocks
    additions.py   further inputs of the MLP
    model.py       the whole model

Shapes here add W windows, P slots in a window, Q candidates in a window, and A for the width of an
action's embedding. X stands for either P or Q. The batch has B = W·Q rows.
"""
