"""This package holds what every layer may use. Nothing here imports from another layer."""
