"""From an experiment to its trials, and from finished trials to results."""
