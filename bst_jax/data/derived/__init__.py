"""This package holds the features that are computed for each batch, and are not in the store.

`interface.py` defines the two kinds. Derived features give codes to embed: the tokens' positions
(`positions.py`), feature crosses (`crosses.py`) and item trends (`trends.py`). Pair features give
numbers about a user and an item: the live counts (`counts.py`) and the repeats (`repeats.py`).
"""
