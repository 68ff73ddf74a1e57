"""Features that are computed for each batch, such as time gaps and crosses."""
