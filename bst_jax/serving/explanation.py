"""An `Explanation` is what `TrainedModel.explain` returns: a score, and the attention behind it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from bst_jax.reports.pages import BLUE, ORANGE, new_axes
from bst_jax.reports.run_plots import duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Explanation:
    """An `Explanation` holds one item's score, and the attention that it pays to the history.

    Attributes:
        score: The item's probability of a positive label.
        table: A row for each event of the history, oldest first, and then one for the target item.
            Its columns are `item_id`, `gap_seconds` (the time before the request), `attention` (the
            mean of the heads), and `head_N` for each head.
        stages: Each stage's part of the score's logit, by the stage's name. The first stage is
            the network. A next-item model may have a second, which adjusts the network's logit.
    """

    score: float
    table: pa.Table
    stages: dict[str, float]

    def plot(self) -> Figure:
        """Returns a chart with a bar for the attention to each event, and one for the target."""
        labels = []
        for row in self.table.select(["item_id", "gap_seconds"]).to_pylist():
            age = f", {duration(row['gap_seconds'])} before" if row["gap_seconds"] else ""
            labels.append(str(row["item_id"])[:30] + age)
        labels[-1] += " (the target)"
        colors = [BLUE] * (len(labels) - 1) + [ORANGE]

        axes = new_axes("Attention, mean of the heads", "", (6, 1.2 + 0.22 * len(labels)))
        axes.barh(range(len(labels)), self.table["attention"], color=colors)
        axes.set_yticks(range(len(labels)), labels, parse_math=False)  # An id may hold a $.
        axes.invert_yaxis()
        axes.set_title(self._title())
        return axes.figure.figure

    def _title(self) -> str:
        title = f"Score {self.score:.3f}"
        if len(self.stages) > 1:
            parts = [f"{name.replace('_', ' ')} {part:+.2f}" for name, part in self.stages.items()]
            title += f"\nLogit: {', '.join(parts)}"
        return title


def attention_table(items: list, gap_seconds: list, attention_HT: np.ndarray) -> pa.Table:
    """Returns `Explanation.table`, given the attention of H heads to each of T tokens."""
    columns = {
        "item_id": pa.array(items, pa.string()),
        "gap_seconds": pa.array(gap_seconds, pa.float64()),
        "attention": attention_HT.mean(0),
    }
    for head, attention_T in enumerate(attention_HT):
        columns[f"head_{head}"] = attention_T
    return pa.table(columns)
