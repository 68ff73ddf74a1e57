"""Metrics, simple rules and statistics. They take scores, and know no trainer and no family."""
