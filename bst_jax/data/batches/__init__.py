"""From the event store to examples and batches."""
