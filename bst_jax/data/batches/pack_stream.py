"""These names have moved to `orders.py` and `stream_factories.py`."""

from bst_jax.data.batches.orders import compares_requests
from bst_jax.data.batches.stream_factories import row_stream as PackStream

__all__ = ["PackStream", "compares_requests"]
