"""This package computes what the plain formulas compute, only faster.

No formula of a model is defined here, so a reader of the models can skip it. Each function is
checked against its plain form, for values and for gradients, in tests/model/.

    attention.py            cheaper orders of multiplication for BST's blocks
    length_groups.py        cutting the padding off a training batch's short histories
    gradients.py            the switch for written-out gradients, and matrix products that use them
    timeline_attention.py   the written-out gradient of the timeline model's attention
    softmax.py              the written-out gradient of the next-item softmax's denominator
"""
