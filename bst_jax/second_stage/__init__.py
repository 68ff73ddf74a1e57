"""A second stage is fitted after the network, and re-ranks candidates with counts from the log."""
