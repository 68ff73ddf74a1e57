"""Where a score comes from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from bst_jax.reports.pages import BLUE, ORANGE, new_axes
from bst_jax.reports.run_plots import duration


@dataclass(frozen=True)
class Explanation:
    """One item's score, and the attention that it pays to the history.

    `table` has a row for each past event, oldest first, and then one for the target itself.
    `stages` holds each stage's part of the score's logit.
    """

    score: float
    table: pa.Table
    stages: dict[str, float]

    def plot(self) -> Figure:
        items, gaps = (self.table[name].to_pylist() for name in ("item_id", "gap_seconds"))
        names = [
            str(item)[:30] + (f", {duration(gap)} before" if gap else "")
            for item, gap in zip(items, gaps, strict=True)
        ]
        names[-1] += " (the target)"
        axes = new_axes("Attention, mean of the heads", "", (6, 1.2 + 0.22 * len(names)))
        axes.barh(
            range(len(names)), self.table["attention"], color=[BLUE] * len(gaps[1:]) + [ORANGE]
        )
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.invert_yaxis()
        parts = ", ".join(f"{name.replace('_', ' ')} {x:+.2f}" for name, x in self.stages.items())
        axes.set_title(f"Score {self.score:.3f}" + (f"\nLogit: {parts}" if "," in parts else ""))
        return axes.figure.figure


def attention_table(items: list, gaps: list, attention_HT: np.ndarray) -> pa.Table:
    heads = {f"head_{number}": row for number, row in enumerate(attention_HT)}
    columns = {"item_id": pa.array(items, pa.string()), "gap_seconds": pa.array(gaps, pa.float64())}
    return pa.table(columns | {"attention": attention_HT.mean(0)} | heads)
