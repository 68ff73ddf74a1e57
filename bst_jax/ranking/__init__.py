"""Ranking a whole catalogue for many users: by a model or by a simple rule, and how well."""
