"""The journal, written as a log, means to training what its events meant to the service."""

import shlex
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import FIRST_CODE
from bst_jax.service.journal import Journal, Row, as_json
from bst_jax.service.journal_log import writing
from bst_jax.service.journal_log.original import original_log
from bst_jax.service.journal_log.writing import write_log
from bst_jax.service.live import LiveModel
from bst_jax.serving.saved import open_run
from tests.commands import run_command
from tests.helpers import (
    NEXT_ITEM,
    START,
    TIMELINE,
    impressions,
    purchases,
    untrained_run,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
CUT = START + 50 * 170


@dataclass(frozen=True)
class Case:
    """A run's settings and files, and the calls of `observe` that its service then accepts."""

    recipe: str
    options: dict
    files: dict[str, list[dict]]
    calls: list[dict[str, list[dict]]]

    def config(self, folder, overrides=()):
        paths = {f"data.{key}": str(folder / f"{key}.csv") for key in self.files}
        return load_config(f"log.py:{self.recipe}", self.options | paths | dict(overrides))

    def write_run(self, folder):
        for key, rows in self.files.items():
            write_csv(folder / f"{key}.csv", rows)
        untrained_run(self.config(folder), folder / "run")
        return folder / "run"


def cut(rows, time=CUT):
    earlier = [row for row in rows if row["timestamp"] < time]
    return earlier, [row for row in rows if row["timestamp"] >= time]


def without(row, *names):
    return {name: cell for name, cell in row.items() if name not in names}


def renamed(rows, **names):
    return [{names.get(name, name): cell for name, cell in row.items()} for row in rows]


def as_iso(row):
    return row | {"timestamp": datetime.fromtimestamp(row["timestamp"], UTC).isoformat()}


def labels_that_come_later():
    shown, viewed = impressions()
    (old, new), (old_views, new_views) = cut(shown), cut(viewed)
    late = next(row for row in reversed(old) if not row["label"])
    with_ids = [view | {"event_id": f"v{number}"} for number, view in enumerate(new_views)]
    bare = [row | {"category": None} if row["item_id"] == "i30" else row for row in new]
    calls = [
        [without(row, "label") | {'a "note"': "=1+1"} for row in bare],
        renamed(with_ids, item_id="page"),
        [as_iso(without(row, "position", "device")) for row in new if row["label"]],
        [row | {"label": 0} for row in new[::3]],
        [with_ids[0] | {"timestamp": CUT + 7}, late | {"label": 1}],
        [with_ids[1] | {"event_id": "another"}, with_ids[2] | {"event_id": None, "action": "cart"}],
    ]
    options = {
        "data.columns.user": "shopper",
        "data.columns.action": "action",
        "data.behaviour.item": "page",
        "data.features.context": "device",
    }
    files = {
        "path": renamed(old, user_id="shopper"),
        "behaviour_path": renamed(old_views, user_id="shopper", item_id="page"),
    }
    return Case("timeline", TIMELINE | options, files, [{"events": rows} for rows in calls])


def _impressions_and_clicks():
    shown, _ = impressions()
    clicks = [row | {"timestamp": row["timestamp"] + 9} for row in shown if row["label"]]
    return [[without(row, "label") for row in rows] for rows in (shown, clicks)]


def clicks_in_a_file():
    (old, new), (old_clicks, new_clicks) = map(cut, _impressions_and_clicks())
    calls = [
        {"events": new[:99]},
        {"events": new[90:], "clicks": new_clicks[10:]},
        {"clicks": new_clicks[5:20]},
        {"events": [row | {"label": 1} for row in new_clicks[:5]]},
    ]
    return Case("timeline", TIMELINE, {"path": old, "clicks_path": old_clicks}, calls)


def clicks_among_impressions():
    shown, clicks = _impressions_and_clicks()
    old, new = cut([row | {"event": "shown"} for row in shown])
    old_clicks, new_clicks = cut([row | {"event": "click"} for row in clicks])
    calls = [
        {"events": [without(row, "event") for row in new]},
        {"events": new[:50] + new_clicks[:20]},
        {"clicks": [without(row, "event") for row in new_clicks[10:]]},
    ]
    options = {
        "data.columns.label": "event",
        "data.label.positive_values": "click",
        "data.label.impression_values": "shown",
    }
    return Case("timeline", TIMELINE | options, {"path": old + old_clicks}, calls)


def a_request_in_each_row(cells_of, options=()):
    """`cells_of` turns a request's rows into the cells with its items and labels."""
    requests = defaultdict(list)
    for row in impressions()[0]:
        requests[row["request_id"]].append(row)

    def as_list(rows):
        categories = "|".join(row["category"] for row in rows)
        shared = {"user_id": rows[0]["user_id"], "timestamp": rows[0]["timestamp"]}
        return shared | {"category": categories} | cells_of(rows)

    old, new = cut([as_list(rows) for rows in requests.values()])
    unclicked = [as_list([row | {"label": 0} for row in rows]) for rows in requests.values()]
    calls = [{"events": cut(unclicked)[1]}, {"events": new}]
    return Case("timeline", TIMELINE | dict(options), {"path": old}, calls)


def joined(rows, form):
    return "|".join(form.format(**row) for row in rows) or None


def lists_of_clicked_items():
    return a_request_in_each_row(
        lambda rows: {
            "shown": joined(rows, "{item_id}"),
            "click": joined([row for row in rows if row["label"]], "{item_id}"),
        },
        {"data.columns.shown_items": "shown", "data.columns.label": "click"},
    )


def lists_of_labels():
    return a_request_in_each_row(
        lambda rows: {"item_id": joined(rows, "{item_id}"), "label": joined(rows, "{label}")}
    )


def lists_of_marked_items():
    return a_request_in_each_row(lambda rows: {"item_id": joined(rows, "{item_id}-{label}")})


def several_labels_and_weights():
    shown = [
        row | {"like": row["position"] % 2, "worth": 2, "tags": f"t{row['position']}|all"}
        for row in impressions()[0]
    ]
    old, new = cut(shown)
    calls = [
        [without(row, "like", "worth") | {"tags": row["tags"].split("|")} for row in new],
        [without(row, "tags", "worth") | {"label": 0} for row in new[9:]],
        [row | {"like": 0, "worth": 3} for row in new[::2]],
    ]
    options = {
        "data.columns.labels": "label,like",
        "data.columns.weight": "worth",
        "data.features.context": "tags:multi",
    }
    return Case("timeline", TIMELINE | options, {"path": old}, [{"events": rows} for rows in calls])


def purchases_without_labels():
    end = START + 75 * 86_400
    old, new = cut(purchases(), end)
    new = [row | {"event_id": number} for number, row in enumerate(new)]
    calls = [new[:80], new[60:], [without(row, "event_id") for row in new[::7]]]
    options = NEXT_ITEM | {"data.end": str(end)}
    files = {"path": [*old, old[0] | {"timestamp": end}]}
    return Case("next_item", options, files, [{"events": rows} for rows in calls])


CASES = {
    case.__name__: case()
    for case in (
        labels_that_come_later,
        clicks_in_a_file,
        clicks_among_impressions,
        lists_of_clicked_items,
        lists_of_labels,
        lists_of_marked_items,
        several_labels_and_weights,
        purchases_without_labels,
    )
}


def write_journal(path, calls):
    with closing(Journal(path)) as journal:
        for call in calls:
            rows = [
                Row(name, None, text) for name, rows in call.items() for text in as_json(rows, name)
            ]
            journal.append(rows, len(rows))
    return journal


def events_of(store):
    """Counts each distinct event of a store, with all that a model reads of it."""
    rows = np.arange(store.event_count)
    columns = [store.raw_ids(field, rows).to_pylist() for field in ("user", "item")]
    columns += [store.logged_times(rows), store.times, store.labels, store.is_behaviour(rows)]
    for array in (store.click_lags, store.display_positions, store.weights):
        columns += [] if array is None else [np.where(store.is_behaviour(rows), 0, array)]
    for feature in store.features:
        texts = [""] * FIRST_CODE + store.field_texts(feature.field).to_pylist()
        values = store.field_values(feature.field)
        lists = store.field_lists(feature.field)[values] if feature.holds_lists else values[:, None]
        columns.append([" ".join(sorted(texts[number] for number in row)) for row in lists])
    columns += [store.outcome_labels(number) for number in range(len(store.outcomes))]
    return Counter(zip(*(np.asarray(column, object).tolist() for column in columns), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_training_gets_the_events_that_the_model_has(name, tmp_path):
    case = CASES[name]
    workdir = case.write_run(tmp_path)
    model = load_run(workdir)
    for call in case.calls:
        model.observe(**call)
    model.save(tmp_path / "save")
    run = open_run(tmp_path / "save")
    expected = events_of(run.coder.store)
    journal = write_journal(tmp_path / "journal.sqlite", case.calls)

    whole = write_log(run, journal, tmp_path / "whole", original_log(run))
    assert events_of(load_dataset(case.config(tmp_path, whole.settings)).store) == expected
    alone = write_log(run, journal, tmp_path / "alone")
    update = case.config(tmp_path, alone.settings | {"train.init_from": str(workdir)})
    assert events_of(load_dataset(update).store) == expected


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """The folder of a run, and of the state of its service, which is running."""
    folder = tmp_path_factory.mktemp("shop")
    case = CASES["labels_that_come_later"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bst_jax.service.live._warm_up", lambda *_: None)
        live = LiveModel(case.write_run(folder), folder / "state", learn_every=0)
    with live:
        for call in case.calls:
            live.observe(call["events"], [])
        live.forget("u3")
        yield folder


def printed_settings(output):
    (line,) = (line for line in output.splitlines() if line.startswith("--config."))
    return dict(flag.removeprefix("--config.").split("=", 1) for flag in shlex.split(line))


def test_the_printed_flags_update_the_served_run(shop, tmp_path):
    output = tmp_path / "the log"
    printed = run_command("bst_jax.journal", f"--state={shop / 'state'}", f"--output={output}")
    events = pq.read_table(output / "events.parquet")
    assert set(events['a "note"'].to_pylist()) == {"=1+1", None}
    assert {"shopper", "item_id"} <= set(events.column_names) - {"user_id", "page"}
    assert "user_id" not in events.column_names
    assert min(events["timestamp"].to_pylist()) in range(START, CUT)
    behaviour = pq.read_table(output / "behaviour.parquet")
    assert set(behaviour.column_names) == {"shopper", "page", "timestamp", "action", "event_id"}

    settings = printed_settings(printed) | {"train.init_from": str(shop / "run")}
    config = CASES["labels_that_come_later"].config(shop, settings | {"train.refit": False})
    train_and_evaluate(config, tmp_path / "update")
    assert load_run(tmp_path / "update").event_count > load_run(shop / "run").event_count


def test_a_forgotten_user_is_left_out_of_the_original_log_too(shop, tmp_path):
    flags = (f"--state={shop / 'state'}", f"--output={tmp_path}", "--with_log")
    settings = printed_settings(run_command("bst_jax.journal", *flags))
    assert len(settings) == 2
    for path in settings.values():
        users = set(pq.read_table(path)["shopper"].to_pylist())
        assert users == {f"u{number}" for number in range(12)} - {"u3"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--output=run"], "Give a new or empty folder"),
        (["--output=path.csv"], "Give a new or empty folder"),
        (["--output=state/log"], "lies in the state"),
        (["--output=log", "--state=run"], "is not a service's state"),
        (["--output=log", "--with_log", "--config.data.path=moved.csv"], "moved.csv does not"),
        (["--output=log", "--with_log", "--config.seed=1"], "has fixed seed"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(shop, flags, cause):
    before = set(shop.iterdir())
    assert cause in run_command("bst_jax.journal", "--state=state", *flags, cwd=shop, status=1)
    assert set(shop.iterdir()) == before


def test_a_failure_leaves_no_file(shop, tmp_path, monkeypatch):
    run = open_run(shop / "run")
    with pytest.raises(UserError, match="holds no event"):
        write_log(run, write_journal(tmp_path / "empty.sqlite", []), tmp_path / "logs/log")

    def fill_the_disk(rows, file, path):
        path.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "_write_file", fill_the_disk)
    journal = write_journal(tmp_path / "journal.sqlite", CASES["labels_that_come_later"].calls[:1])
    with pytest.raises(OSError, match="No space"):
        write_log(run, journal, tmp_path / "logs/log")
    assert not any((tmp_path / "logs").iterdir())
