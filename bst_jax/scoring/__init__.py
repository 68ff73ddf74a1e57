"""Scorers apply a model's trained parameters to batches of any size, on one device."""
