"""From files to an event store, and from the store to batches."""
