"""This package holds the features that are computed for each batch, and are not in the store.

`interface.py` defines the two kinds. Derived features give codes to embed: the tokens' positions
(`positions.py`), feature crosses (`crosses.py`) and item trends (`trends.py`). Pair features give
numbers about a user and an item: the live counts (`counts.py`) and the repeats (`repeats.py`).

The trends and the live counts both describe earlier impressions and clicks. The trends stop where
training ends, and the live counts go on. The repeats say how often and how lately the user has had
the item.
"""
