"""A run's `report.html`."""

import numpy as np

from bst_jax.analysis import pages, run_plots
from bst_jax.config.overrides import flatten

_COLUMNS = {
    "auc": "AUC",
    "best_possible_auc": "Best possible AUC",
    "item_rate_auc": "AUC of the item's click rate",
    "gauc": "gAUC",
    "logloss": "Log loss",
    "calibration": "Calibration",
}


def metric_rows(metrics: dict) -> list[dict[str, str]]:
    def row(split: str, values: dict) -> dict[str, str]:
        shown = {title: values[key] for key, title in _COLUMNS.items() if key in values}
        texts = {title: "n/a" if x is None else f"{x:.4f}" for title, x in shown.items()}
        return {"Split": split, **texts, "Rows": f"{values['rows']:,}"}

    return [row(split, metrics[split]) for split in ("valid", "test") if split in metrics]


def render_run_report(
    config: dict,
    metrics: dict,
    data: dict[str, list[dict[str, str]]],
    warnings: list[str],
    attention: tuple[np.ndarray, np.ndarray] | None,
    curves: tuple[list[tuple[int, float]], list[dict]],
    labels: np.ndarray,
    scores: dict[str, np.ndarray],
    history_lengths: np.ndarray,
) -> str:
    """The report's HTML.

    The last three arguments describe the test rows, or the validation rows if test is unscored.
    """
    split = "test" if "test" in metrics else "valid"
    figures = {
        "Learning curves": run_plots.loss_curves(*curves),
        "Validation AUC": run_plots.auc_curve(curves[1], metrics["best_step"]),
        f"ROC, {split}": run_plots.roc(labels, scores),
        f"Calibration, {split}": run_plots.calibration(labels, scores["model"]),
        f"AUC by history length, {split}": run_plots.auc_by_history(
            labels, scores, history_lengths
        ),
    }
    if attention:
        figures["Attention by time gap, valid"] = run_plots.attention_by_gap(*attention)
    return pages.render(
        "run.html",
        config=config,
        metrics=metrics,
        split=split,
        metric_rows=metric_rows(metrics),
        figures={title: pages.as_image_source(pages.as_svg(f)) for title, f in figures.items()},
        input_sizes=[
            {"Input of the MLP": name, "Root mean square": f"{size:.4f}"}
            for name, size in metrics["diagnostics"]["mlp_input_sizes"].items()
        ],
        data=data,
        warnings=warnings,
        settings=[{"Key": key, "Value": repr(value)} for key, value in flatten(config).items()],
    )
