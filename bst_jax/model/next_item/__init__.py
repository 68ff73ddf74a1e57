"""The next-item model: a timeline's vector against a vector for each item of the catalogue."""
