"""Using a trained run: scoring raw rows, ranking, explaining and exporting."""
