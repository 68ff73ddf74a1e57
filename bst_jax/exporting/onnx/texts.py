"""`Spelling.value` and `TextIndex.places` as ONNX nodes.

ONNX can split, join and match texts, but not edit them. So the graph takes off spaces and zeros,
of which there may be any number, and its tables list the other spellings.
"""

import numpy as np
import pyarrow as pa

from bst_jax.data.reading.spelling import DECIMAL, SPACES, WHOLE, Spelling, nearest, other_spellings
from bst_jax.data.store.coding import TextIndex
from bst_jax.exporting.onnx.graph import Value

_END = "\uffff"  # No text holds it, so it can mark both ends of one.


def spelled(texts: Value, spelling: Spelling) -> Value:
    """For texts along one axis. A missing one is empty."""
    graph, odd = texts.graph, f"(?s)[{SPACES}].*|.*[{SPACES}]|.*\xa0.*"
    texts = graph.repeated(_respaced, texts, lambda own: matches(own, odd).count(0) > 0)
    texts = matches(texts, WHOLE).where(_halves(texts, ".")[0], texts)
    missing = [own for word in sorted(spelling.missing) for own in (word, *other_spellings(word))]
    return (graph.look_up(texts, dict.fromkeys(missing, 1), 0) > 0).where("", texts)


def is_given(spelled_texts: Value) -> Value:
    return matches(spelled_texts, "(?s).+")


def places(texts: Value, spelled_texts: Value, values: list[str]) -> Value:
    """Each text's position among the values, or −1."""
    graph, index = texts.graph, TextIndex(pa.chunked_array([values], pa.string()))
    near, table = [*map(nearest, values)], index.spellings()
    # As it came first, since an older run's values may differ in their spelling alone.
    both = graph.look_up(
        graph("Concat", texts.expanded(0), spelled_texts.expanded(0), axis=0), table, -1
    )
    found = (both[0] < 0).where(both[1], both[0])
    numbers = {x: table[text] for text in near if (x := _decimal(text)) is not None}
    decimal = matches(spelled_texts, DECIMAL)
    by_number = graph.look_up(decimal.where(spelled_texts, "0").astype(np.float64), numbers, -1)
    return (decimal & (found < 0)).where(by_number, found) if numbers else found


def _decimal(text: str) -> float | None:
    """The number that `nearest` writes like this."""
    try:
        return float(text) if str(float(text)).removesuffix(".0") == text != "nan" else None
    except ValueError:
        return None


def matches(texts: Value, pattern: str) -> Value:
    return texts.graph("RegexFullMatch", texts, pattern=pattern)


def _respaced(texts: Value) -> Value:
    """One step: a space less at either end, and a no-break space less inside."""
    marked = _joined(texts.graph.value(_END), texts, _END)
    for space in SPACES:
        marked = _replaced(_replaced(marked, _END + space, _END), space + _END, _END)
    return _halves(_halves(_replaced(marked, "\xa0", " "), _END)[1], _END)[0]


def _replaced(texts: Value, old: str, new: str) -> Value:
    before, after, found = _halves(texts, old)
    return found.where(_joined(before, new, after), texts)


def _joined(first: Value, second: Value | str, third: Value | str) -> Value:
    return first.graph("StringConcat", first.graph("StringConcat", first, second), third)


def _halves(texts: Value, separator: str) -> tuple[Value, Value, Value]:
    """`str.partition`. One more text that holds the separator ensures two columns."""
    graph = texts.graph
    more = graph("Concat", texts, [f"a{separator}a"], axis=0)
    split = graph("StringSplit", more, delimiter=separator, maxsplit=1, outputs=2)
    parts, counts = (graph("Slice", x, [0], [-1]) for x in split)
    return graph("Gather", parts, 0, axis=1), graph("Gather", parts, 1, axis=1), counts > 1
