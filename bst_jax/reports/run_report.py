"""This module presents a run's metrics: the table that the command prints, and `report.html`.

Its functions take `metrics`, which is the run's `metrics.json` as a dictionary.

The *earlier model*, under "parent", is the one whose weights the run started from, which makes the
run an update. The *frozen* model is the one that training ended with. In the *replay*, it goes on
learning from the held-out rows, and scores each row before it learns from it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bst_jax.config.overrides import flatten
from bst_jax.evaluation.metrics import resolve_auto, title
from bst_jax.reports import (
    pages,
    ranking_slices,
    ranking_table,
    replay_plots,
    replay_summary,
    request_table,
    run_plots,
    verdict_plots,
)
from bst_jax.reports.comparisons import (
    delivered_figures,
    delivers_replay,
    judged_split,
    measured_models,
    standing_of,
)
from bst_jax.reports.text_tables import Rows
from bst_jax.reports.verdict import verdict_on

if TYPE_CHECKING:
    from matplotlib.axes import Axes
EVEN_DISTANCE = 0.01  # Attention that is closer than this to even weights is in effect a mean.
_HEADINGS = {
    "auc": "AUC",
    "best_possible_auc": "Best possible AUC",
    "item_rate_auc": "AUC of the item's {}",
    "item_and_position_auc": "With its position",
    "logloss": "Log loss",
    "calibration": "Calibration",
    "weighted_calibration": "Weighted calibration",
}
# These metrics mean something only if the scores are probabilities of the label.
_PROBABILITY_METRICS = ("logloss", "calibration", "weighted_calibration")
_MEANINGS = {
    "AUC": "How often a positive row scores higher than a negative one, among all users' rows.",
    "Best possible AUC": "The AUC of the simulation's own probabilities.",
    "With its position": "The AUC of the item's appeal times the attention at the row's position.",
    "Log loss": "How surprised the model is by the labels; lower is better.",
    "Calibration": "The mean score over the mean label; 1 is ideal.",
    "Weighted calibration": "The same, with each row counted by its weight, as in training.",
}


def item_measure(metrics: dict) -> str:
    """Names an item's share of positives. Among sampled negatives, it is not a click rate."""
    return "click rate" if metrics["labelled"] else "popularity"


def metric_rows(metrics: dict) -> Rows:
    """Returns the main table, with a row for each split, model and label."""
    headings = _metric_headings(metrics)
    rows = []
    for split in ("valid", "test"):
        if split not in metrics:
            continue
        if "replay" in metrics[split]:
            rows += _rows_by_label(f"{split}, frozen", metrics[split], headings)
            rows += _rows_by_label(f"{split}, replay", metrics[split]["replay"], headings)
        else:
            rows += _rows_by_label(split, metrics[split], headings)
        earlier = metrics.get("parent", {}).get(split)
        if earlier:
            rows.append(_metric_row(f"{split}, the earlier model", earlier, headings))
    blank_row = dict.fromkeys(rows[0], "")
    return [blank_row | row for row in rows]


def _rows_by_label(name: str, figures: dict, headings: dict[str, str]) -> Rows:
    """Returns one model's rows on one split, with a row for each of the log's labels."""
    if "outcomes" not in figures:
        return [_metric_row(name, figures, headings)]
    # The split's own metrics are those of the first label, together with the references.
    main_label = next(iter(figures["outcomes"]))
    by_label = figures["outcomes"] | {main_label: figures}
    return [_metric_row(f"{name}, {label}", one, headings) for label, one in by_label.items()]


def _metric_headings(metrics: dict) -> dict[str, str]:
    """Returns the main table's heading for each metric that applies to the run."""
    headings = {name: text.format(item_measure(metrics)) for name, text in _HEADINGS.items()}
    for name in metrics["valid"]:
        if ":" in name:  # A custom metric is named `module:function`.
            headings[name] = title(name)
    if not metrics["predicts_labels"]:
        for name in _PROBABILITY_METRICS:
            del headings[name]
    return headings


def _metric_row(name: str, figures: dict, headings: dict[str, str]) -> dict[str, str]:
    row = {"Split": name}
    for metric, heading in headings.items():
        if metric in figures:
            value = figures[metric]
            row[heading] = "n/a" if value is None else f"{value:.4f}"
    row["Rows"] = f"{figures['rows']:,}"
    return row


def delivered_model(metrics: dict) -> str:
    """Says which models were measured, and which one the run's folder serves."""
    if "replay" in metrics["valid"]:
        sentences = [replay_summary.delivered_model(metrics)]
    elif refit := metrics.get("refit"):  # Runs of earlier formats refitted without a replay.
        sentences = [
            "The metrics come from weights that had not seen the held-out rows. The model that "
            f"this run delivers then learned from them too, up to {refit['trained_until']} UTC."
        ]
    else:
        sentences = [
            "The metrics come from weights that had not seen the held-out rows. This run delivers "
            "those weights. With train.refit=True, they go on learning from the later rows, and "
            "the run measures what that gains."
        ]
    # The network is measured alone only if a second stage follows it.
    if "network" in metrics["valid"].get("ranking", {}).get("stages", {}):
        sentences.append("The second stage is fitted on validation, so judge it by test.")
    return " ".join(sentences)


def chosen_step(metrics: dict) -> str:
    """Says which step's weights were kept. An update that learns in rounds keeps its last."""
    if "parent" in metrics and metrics["best_step"] == metrics["steps"]:
        return f"The update keeps the weights of its last step, {metrics['steps']:,}."
    return f"Validation chose step {metrics['best_step']:,} of {metrics['steps']:,}."


def waiting(metrics: dict) -> str:
    """Says for what share of training the devices waited for batches, if that was measured."""
    share = metrics.get("waiting_share")
    if share is None:
        return ""
    return f"The devices waited for batches during {share:.1%} of the training time."


def ranking_section(metrics: dict) -> dict | None:
    """Returns the texts and tables on recommending, or None if the catalogue was not ranked."""
    split = "test" if "ranking" in metrics.get("test", {}) else "valid"
    ranking = delivered_figures(metrics, split).get("ranking")
    if not ranking:
        return None
    models = {name: one["ranking"] for name, one in measured_models(metrics[split]).items()}
    earlier = metrics.get("parent", {}).get(split, {}).get("ranking")
    return {
        "verdict": ranking_table.verdict(ranking, split),
        "scope": ranking_table.scope(ranking),
        "rows": ranking_table.table_rows(models, earlier),
        "slice_rows": ranking_slices.table_rows(models),
        "slice_scope": ranking_slices.SCOPE,
    }


def render_run_report(
    config: dict,
    metrics: dict,
    warnings: list[str],
    name: str,
    data: dict[str, Rows],
    lists: list[Rows],
    attention: tuple[np.ndarray, np.ndarray] | None,
    curves: tuple[list[tuple[int, float]], list[dict]],
    labels: np.ndarray,
    scores: dict[str, np.ndarray],
    history_lengths: np.ndarray,
) -> str:
    """Returns the HTML of a run's report.

    The last three arguments describe the test rows, or the validation rows if test was not scored.

    Args:
        config: The run's config.
        metrics: The run's metrics.
        warnings: The warnings about the log and the model.
        name: The run's name, for the page's title.
        data: The tables of `data_summary`.
        lists: The tables of `shown_tables`, with some users' recommendations.
        attention: The age in seconds of some history events, and the attention that each got.
        curves: The training loss as (step, loss) pairs, and the metrics of each validation.
        labels: The label of each row.
        scores: The score of each row, by the model and by each reference.
        history_lengths: The number of events in each row's history.
    """
    training_figures = _training_figures(config, metrics, *curves)
    if attention:
        training_figures["Attention by time gap, valid"] = run_plots.attention_by_gap(*attention)
    row_figures = _row_figures(metrics, labels, scores, history_lengths)
    rows = metric_rows(metrics)
    standing = standing_of(metrics)
    requests = request_table.section(metrics)
    bias = metrics.get("position_bias")
    return pages.render(
        "run.html",
        name=name,
        config=config,
        metrics=metrics,
        split=judged_split(metrics),
        delivered=delivered_model(metrics),
        delivers_replay=delivers_replay(metrics),
        replay_findings=replay_summary.findings(metrics),
        replay_figures={
            caption: _image(axes) for caption, axes in replay_plots.figures(metrics).items()
        },
        chosen_step=chosen_step(metrics),
        waiting=waiting(metrics),
        drawn_rows=len(labels),
        metric_rows=rows,
        row_meanings={heading: text for heading, text in _MEANINGS.items() if heading in rows[0]},
        ranking=ranking_section(metrics),
        lists=lists,
        requests=requests,
        verdict=verdict_on(standing),
        gains_figure=_image(verdict_plots.gains(standing)),
        position_figure=_image(verdict_plots.attention_by_position(bias)) if bias else "",
        slices_figure=_image(verdict_plots.slices(requests["slices"])) if requests else "",
        row_figures={caption: _image(axes) for caption, axes in row_figures.items()},
        training_figures={caption: _image(axes) for caption, axes in training_figures.items()},
        input_sizes=[
            {"Input of the MLP": name, "Root mean square": f"{size:.4f}"}
            for name, size in metrics["diagnostics"]["mlp_input_sizes"].items()
        ],
        data=data,
        warnings=warnings,
        settings=[{"Key": key, "Value": repr(value)} for key, value in flatten(config).items()],
    )


def _training_figures(
    config: dict, metrics: dict, losses: list[tuple[int, float]], validations: list[dict]
) -> dict[str, Axes]:
    """Draws the course of training, and returns the figures by their captions."""
    # Validation's log loss is drawn beside the training loss only if the two are of one kind.
    is_listwise = config["train"]["request_weight"] and "requests" in metrics["valid"]
    trains_on_log_loss = metrics["predicts_labels"] and not is_listwise
    metric = resolve_auto(config["train"]["select_by"], metrics["valid"])
    return {
        "Learning curves": run_plots.loss_curves(losses, validations if trains_on_log_loss else []),
        f"Validation {title(metric)}": run_plots.validation_curve(
            validations, metric, metrics["best_step"]
        ),
    }


def _row_figures(
    metrics: dict, labels: np.ndarray, scores: dict[str, np.ndarray], history_lengths: np.ndarray
) -> dict[str, Axes]:
    """Draws how well the held-out rows were scored, and returns the figures by their captions."""
    split = judged_split(metrics)
    item_rate_title = f"Item's {item_measure(metrics)}"
    figures = {
        f"ROC, {split}": run_plots.roc(labels, scores, item_rate_title),
        f"AUC by history length, {split}": run_plots.auc_by_history(
            labels, scores, history_lengths, item_rate_title
        ),
    }
    if metrics["predicts_labels"]:
        observed = "Click rate" if metrics["labelled"] else "Share of real events"
        figures[f"Calibration, {split}"] = run_plots.calibration(labels, scores["model"], observed)
    return figures


def _image(axes: Axes | None) -> str:
    return pages.as_image_source(pages.as_svg(axes)) if axes else ""


def model_warnings(metrics: dict, even_on_purpose: bool) -> list[str]:
    """Returns a warning for each thing that a run's metrics show to be wrong with its model.

    `even_on_purpose` says that the config asks for even attention, which then is not a fault.
    """
    warnings = [] if even_on_purpose else _warn_of_even_attention(metrics)
    warnings += _warn_of_low_auc(metrics)
    warnings += _warn_of_a_worse_update(metrics)
    warnings += replay_summary.warnings(metrics)
    warnings += request_table.warnings(metrics)
    if ranking := delivered_figures(metrics, judged_split(metrics)).get("ranking"):
        warnings += _warn_of_low_recall(ranking, metrics["predicts_labels"])
        warnings += ranking_slices.warnings(ranking)
    return warnings


def _warn_of_even_attention(metrics: dict) -> list[str]:
    distance = metrics["diagnostics"]["attention_distance"]
    if distance is None or distance >= EVEN_DISTANCE:
        return []
    return [
        f"Attention is even (distance {distance:.4f}), so the Transformer only averages the "
        "history. Check that the histories are not empty, and set model.qk_norm=True or lower "
        "model.encoder_scale."
    ]


def _warn_of_low_auc(metrics: dict) -> list[str]:
    if not metrics["predicts_labels"] or "requests" in metrics["valid"]:
        return []  # Such a model is not judged by its AUC over all rows.
    defeats = []
    for split in ("valid", "test"):
        figures = delivered_figures(metrics, split)
        if figures and figures["auc"] <= figures["item_rate_auc"]:
            defeats.append(
                f"{split} AUC {figures['auc']:.4f} against {figures['item_rate_auc']:.4f}"
            )
    if not defeats:
        return []
    return [
        f"The model is no better than the item's {item_measure(metrics)} "
        f"({'; '.join(defeats)}). It may need more training or another train.learning_rate, or "
        "the log holds little else."
    ]


def _warn_of_a_worse_update(metrics: dict) -> list[str]:
    standing = standing_of(metrics)
    if not (standing.earlier and standing.earlier.loses):
        return []
    return [
        f"The update is worse than the earlier model, by "
        f"{standing.format_gain(standing.earlier.gain)} in {standing.measure}. Check the new "
        "events, or train from the start."
    ]


def _warn_of_low_recall(ranking: dict, predicts_labels: bool) -> list[str]:
    better_rules = ranking_table.baselines_by_outcome(ranking).get("loses to")
    if not better_rules:
        return []
    if predicts_labels:
        advice = "The recipe :next_item trains for this task."
    else:
        advice = "It may need more training or more events; until then, use the rule."
    return [
        f"Whatever its AUC, the model recommends worse than a simple rule: "
        f"{'; '.join(better_rules)}. {advice}"
    ]
