"""This name has moved to `stream_factories.py`."""

from bst_jax.data.batches.stream_factories import window_stream as WindowStream

__all__ = ["WindowStream"]
