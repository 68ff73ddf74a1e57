"""This package turns a log's files into the batches that a model reads.

First `layouts` finds the files, then `reading` parses them, `store` codes and indexes the events,
and `batches` gathers them. `derived` and `counting` compute further features.
"""
