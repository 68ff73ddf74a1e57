"""From a log that was read to the event store: split, integer-coded, sorted and indexed."""
