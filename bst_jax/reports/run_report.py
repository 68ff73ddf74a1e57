"""A run's metrics for people: its table, its warnings and `report.html`."""

import numpy as np
from matplotlib.axes import Axes

from bst_jax.config.overrides import flatten
from bst_jax.evaluation.metrics import settled, title
from bst_jax.reports import pages, ranking_table, request_table, run_plots, verdict_plots
from bst_jax.reports.comparisons import judged_split, standing_of
from bst_jax.reports.verdict import verdict_on

EVEN_DISTANCE = 0.01  # Below this, attention is in effect a mean.
_COLUMNS = {
    "auc": "AUC",
    "best_possible_auc": "Best possible AUC",
    "item_rate_auc": "AUC of the item's {}",
    "item_and_position_auc": "With its position",
    "logloss": "Log loss",
    "calibration": "Calibration",
    "weighted_calibration": "Weighted calibration",
}
_MEANINGS = {
    "AUC": "How often a positive row scores higher than a negative one, among all users' rows.",
    "Best possible AUC": "The AUC of the simulation's own probabilities.",
    "With its position": "The AUC of the item's appeal times the attention at the row's position.",
    "Log loss": "How surprised the model is by the labels; lower is better.",
    "Calibration": "The mean score over the mean label; 1 is ideal.",
    "Weighted calibration": "The same, with each row counted by its weight, as in training.",
}


def item_measure(metrics: dict) -> str:
    """Among sampled negatives, the share of positives is no click rate."""
    return "click rate" if metrics["labelled"] else "popularity"


def metric_rows(metrics: dict) -> list[dict[str, str]]:
    titles = {key: text.format(item_measure(metrics)) for key, text in _COLUMNS.items()}
    titles |= {name: title(name) for name in metrics["valid"] if ":" in name}
    if not metrics["predicts_labels"]:
        del titles["logloss"], titles["calibration"], titles["weighted_calibration"]

    def row(split: str, values: dict) -> dict[str, str]:
        shown = {title: values[key] for key, title in titles.items() if key in values}
        texts = {title: "n/a" if x is None else f"{x:.4f}" for title, x in shown.items()}
        return {"Split": split, **texts, "Rows": f"{values['rows']:,}"}

    rows = []
    for split in (split for split in ("valid", "test") if split in metrics):
        main, outcomes = row(split, metrics[split]), [*metrics[split].get("outcomes", {}).items()]
        rows.append(main | ({"Split": f"{split}, {outcomes[0][0]}"} if outcomes else {}))
        rows += [
            dict.fromkeys(main, "") | row(f"{split}, {name}", own) for name, own in outcomes[1:]
        ]
        if earlier := metrics.get("parent", {}).get(split):
            rows.append(dict.fromkeys(main, "") | row(f"{split}, the earlier model", earlier))
    return rows


def delivered_model(metrics: dict) -> str:
    """Says which model was measured, and which one the run's folder serves."""
    measured = "The metrics come from weights that had not seen the held-out rows."
    if metrics["valid"].get("ranking", {}).get("stages"):
        measured += " The second stage is fitted on validation, so judge it by test."
    if refit := metrics.get("refit"):
        rows = "those rows" if refit["whole_pass"] else "some of those rows (train.max_steps)"
        return (
            f"{measured} The model that this run delivers then learned from {rows} too, up to "
            f"{refit['trained_until']} UTC, so no row is left to measure it on."
        )
    return f"{measured} This run delivers those weights; train.refit=True adds the later rows."


def waiting(metrics: dict) -> str:
    if (share := metrics.get("waiting_share")) is None:
        return ""
    return f"The devices waited for batches during {share:.1%} of the training time."


def ranking_section(metrics: dict) -> dict | None:
    """The words and the table on how the catalogue was ranked, if it was."""
    split = "test" if "ranking" in metrics.get("test", {}) else "valid"
    if not (own := metrics[split].get("ranking")):
        return None
    words = {"verdict": ranking_table.verdict(own, split), "scope": ranking_table.scope(own)}
    earlier = metrics.get("parent", {}).get(split, {}).get("ranking")
    return words | {"rows": ranking_table.table_rows(own, earlier)}


def render_run_report(
    config: dict,
    metrics: dict,
    warnings: list[str],
    name: str,
    data: dict[str, list[dict[str, str]]],
    lists: list[list[dict[str, str]]],
    attention: tuple[np.ndarray, np.ndarray] | None,
    curves: tuple[list[tuple[int, float]], list[dict]],
    labels: np.ndarray,
    scores: dict[str, np.ndarray],
    history_lengths: np.ndarray,
) -> str:
    """The report's HTML.

    The last three arguments describe the test rows, or the validation rows if test is unscored.
    """
    split = judged_split(metrics)
    select_by = settled(config["train"]["select_by"], metrics["valid"])
    item = f"Item's {item_measure(metrics)}"
    losses, validations = curves
    listwise = config["train"]["request_weight"] and "requests" in metrics["valid"]
    comparable = validations if metrics["predicts_labels"] and not listwise else []  # as losses
    of_training = {
        "Learning curves": run_plots.loss_curves(losses, comparable),
        f"Validation {title(select_by)}": run_plots.validation_curve(
            validations, select_by, metrics["best_step"]
        ),
    }
    of_rows = {
        f"ROC, {split}": run_plots.roc(labels, scores, item),
        f"AUC by history length, {split}": run_plots.auc_by_history(
            labels, scores, history_lengths, item
        ),
    }
    if metrics["predicts_labels"]:
        observed = "Click rate" if metrics["labelled"] else "Share of real events"
        of_rows[f"Calibration, {split}"] = run_plots.calibration(labels, scores["model"], observed)
    if attention:
        of_training["Attention by time gap, valid"] = run_plots.attention_by_gap(*attention)
    rows = metric_rows(metrics)
    standing = standing_of(metrics)
    requests = request_table.section(metrics)
    bias = metrics.get("position_bias")
    return pages.render(
        "run.html",
        name=name,
        config=config,
        metrics=metrics,
        split=split,
        delivered=delivered_model(metrics),
        waiting=waiting(metrics),
        drawn_rows=len(labels),
        metric_rows=rows,
        row_meanings={t: text for t, text in _MEANINGS.items() if t in rows[0]},
        ranking=ranking_section(metrics),
        lists=lists,
        requests=requests,
        verdict=verdict_on(standing),
        gains_figure=_image(verdict_plots.gains(standing)),
        position_figure=_image(verdict_plots.attention_by_position(bias)) if bias else "",
        slices_figure=_image(verdict_plots.slices(requests["slices"])) if requests else "",
        row_figures={title: _image(axes) for title, axes in of_rows.items()},
        training_figures={title: _image(axes) for title, axes in of_training.items()},
        input_sizes=[
            {"Input of the MLP": name, "Root mean square": f"{size:.4f}"}
            for name, size in metrics["diagnostics"]["mlp_input_sizes"].items()
        ],
        data=data,
        warnings=warnings,
        settings=[{"Key": key, "Value": repr(value)} for key, value in flatten(config).items()],
    )


def _image(axes: Axes | None) -> str:
    return pages.as_image_source(pages.as_svg(axes)) if axes else ""


def model_warnings(metrics: dict, even_on_purpose: bool) -> list[str]:
    """What a run's metrics show to be wrong with its model."""
    warnings = []
    distance = metrics["diagnostics"]["attention_distance"]
    if distance is not None and distance < EVEN_DISTANCE and not even_on_purpose:
        warnings.append(
            f"Attention is even (distance {distance:.4f}), so the Transformer only averages the "
            "history. Check that the histories are not empty, and set model.qk_norm=True or lower "
            "model.encoder_scale."
        )
    beaten = [
        f"{split} AUC {scores['auc']:.4f} against {scores['item_rate_auc']:.4f}"
        for split in ("valid", "test")
        if (scores := metrics.get(split)) and scores["auc"] <= scores["item_rate_auc"]
    ]
    if beaten and metrics["predicts_labels"] and "requests" not in metrics["valid"]:
        warnings.append(
            f"The model is no better than the item's {item_measure(metrics)} "
            f"({'; '.join(beaten)}). It may need more training or another train.learning_rate, or "
            "the log holds little else."
        )
    standing = standing_of(metrics)
    if standing.earlier and standing.earlier.loses:
        warnings.append(
            f"The update is worse than the earlier model, by "
            f"{standing.amount(standing.earlier.gain)} in {standing.measure}. Check the new "
            "events, or train from the start."
        )
    warnings += request_table.warnings(metrics)
    ranked = metrics[judged_split(metrics)].get("ranking")
    if ranked and (better := ranking_table.outcomes(ranked).get("loses to")):
        advice = (
            "The recipe :next_item trains for this task."
            if metrics["predicts_labels"]
            else "It may need more training or more events; until then, use the rule."
        )
        warnings.append(
            f"Whatever its AUC, the model recommends worse than a simple rule: "
            f"{'; '.join(better)}. {advice}"
        )
    return warnings
