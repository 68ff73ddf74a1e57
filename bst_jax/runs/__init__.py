"""One run, from a config to its folder, and from a stored folder back."""
