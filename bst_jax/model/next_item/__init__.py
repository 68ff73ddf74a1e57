"""This package is the next-item model, which ranks the whole catalogue for a user.

It turns a history into one vector, the *query*, and each item into another. An item's logit is
their dot product, so one matrix product scores every item. A small MLP then corrects the logits of
*repeats*, which are the items that the user has had before.

    encoder.py   from a history to its state, through the timeline model's blocks
    head.py      from a state and an item's embeddings to a logit
    model.py     the whole model
    reranker.py  the model of the optional second stage, which reranks the best items

The shapes use the timeline package's letters, but B = W·Q counts histories. Each history
has K targets of its own, and in training all histories share S further ones.
"""
