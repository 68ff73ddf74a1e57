"""How the events of behaviour are told from examples, and which action they have by default."""

from bst_jax.data.reading.sql import literal
from bst_jax.settings import DataSettings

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
