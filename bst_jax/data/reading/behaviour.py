"""This module tells events of behaviour from examples, and gives each kind a default action.

Behaviour, such as a product view from a second log, enters users' histories but is never an
example: a row that a model is trained or measured on. So an event is of one of three kinds: a
negative example (0), a positive example (1), or behaviour (2). The store of prepared events,
serving and the ONNX export all take these definitions from here.
"""

from bst_jax.data.reading.sql import literal
from bst_jax.settings import DataSettings

# In a log with behaviour, an event that states no action gets one of these, indexed by its kind.
DEFAULT_ACTIONS = ("(label 0)", "(label 1)", "(behaviour)")
# The kind of an event of behaviour. An example's kind is its label.
BEHAVIOUR = 2
# The column that marks behaviour among the events that are given to a trained model.
IS_BEHAVIOUR = "is_behaviour"


def event_kind_sql(data: DataSettings) -> str:
    """Returns SQL for an event's kind: its label, −1 if that is missing, or BEHAVIOUR.

    The rows need a boolean column `behaviour`.
    """
    # With several labels, `label` is 0 where the first is missing, while `outcome_0` is −1.
    label = "outcome_0" if data.columns.outcomes else "label"
    return f"if(behaviour, {BEHAVIOUR}, {label})::INT"


def default_action_sql(data: DataSettings) -> str:
    """Returns SQL for an event's default action. It is NULL if the event's label is missing."""
    cases = " ".join(
        f"WHEN {kind} THEN {literal(text)}" for kind, text in enumerate(DEFAULT_ACTIONS)
    )
    return f"CASE {event_kind_sql(data)} {cases} END"
