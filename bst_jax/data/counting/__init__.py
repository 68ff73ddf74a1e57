"""Item-to-item counts, for the rules and for the next-item model's second stage."""
