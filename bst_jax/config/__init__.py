"""Config keys, recipes, overrides and their checks."""
