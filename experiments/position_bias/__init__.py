"""This package checks the correction of position bias, on logs whose truth is known.

Users click the top of a list more often because they notice it more often. *Attention* here is the
chance that a user notices a position, relative to the top. The *click lift* is the share by which
clicks would rise if a model sorted the lists. A run estimates both from its log.

simulation.py makes the logs, judging.py computes the truth, and __main__.py compares the two.
"""
