"""Reading the second log, whose events enter histories and counts but are never examples."""

from dataclasses import replace
from pathlib import Path

from bst_jax.data.reading import exclusions, item_lists
from bst_jax.data.reading.log import Conventions, Log, expected_columns, load_events
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.requests import request_columns
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.sql import literal
from bst_jax.settings import DataSettings, LabelRule

# In a log with behaviour, the action of an event that states none, by `kind_sql`.
STAND_INS = ("(label 0)", "(label 1)", "(behaviour)")
BEHAVIOUR = 2
IS_BEHAVIOUR = "is_behaviour"  # the column that marks it among events given to a trained model


def kind_sql(data: DataSettings) -> str:
    """An event's label, −1 for a missing one, or BEHAVIOUR."""
    return f"if(behaviour, {BEHAVIOUR}, {'outcome_0' if data.columns.outcomes else 'label'})::INT"


def stand_in_sql(data: DataSettings) -> str:
    cases = " ".join(f"WHEN {kind} THEN {literal(text)}" for kind, text in enumerate(STAND_INS))
    return f"CASE {kind_sql(data)} {cases} END"


def read_behaviour(source: Source, data: DataSettings, log: Log, target: Path) -> Log:
    """Writes its events as Parquet, with those of the `log`'s own features that they bring."""
    columns = replace(data.columns, label="", labels=())
    data = replace(data, columns=columns, label=LabelRule(), sheets=())
    with reading(data, source.label(), target.parent) as reader:
        db, table = reader.db, reader.open(source, expected_columns(data))
        own = (feature for feature, home in log.homes.items() if home == "events")
        homes = {feature: "events" for feature in own if table.find(feature.column, feature.key)}
        excluded = [*log.conventions.exclusions, *exclusions.placeholders(db, table, data)]
        separator, _ = item_lists.find_lists(db, table, data)
        conventions = Conventions(separator, exclusions=tuple(excluded))
        found = load_events(
            reader, {"events": table}, data, homes, {}, log.time_format, conventions
        )
        kept = ", ".join(["position, user_id, item_id, time", *(f.field for f in homes)])
        db.execute(f"COPY (SELECT {kept} FROM events) TO {literal(target)}")
        return replace(found, extras=[*request_columns(table, data, required=False)])
