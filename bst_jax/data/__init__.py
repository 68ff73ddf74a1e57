"""This package leads from a log's files to the batches that a model reads.

In that order, `layouts` finds the files, `reading` parses them, `store` codes and indexes the
events, and `batches` gathers them. `derived` and `counting` compute further features.
"""
