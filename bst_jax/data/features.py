"""This module parses the features and the crosses that a config declares.

A feature is written `column[:kind][:width]`, as in "price:numeric:8". A cross is written
`column*column[:width]`. The width is that of the embedding.

A *field* is the internal name of one input of the model. A *token* is what the transformer reads
for one event of a history, or for the target item. A *side table* is a table of users or of items
that comes with the log.
"""

from dataclasses import dataclass
from typing import NamedTuple

from bst_jax.core.batch import PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import plain_name
from bst_jax.settings import MAX_WIDTH, DataSettings

KINDS = ("categorical", "numeric", "multi", "vector", "text")
_SCOPES = ("user", "item", "context")


@dataclass(frozen=True)
class Feature:
    """A `Feature` is a column of the log or of a side table that the model reads."""

    field: str  # its name in SQL, batches and parameters, such as feature_0; never the user's text
    column: str  # its name in the user's files
    scope: str  # what it describes: user, item or context
    key: str  # the config key that declares it
    kind: str = "categorical"  # one of KINDS; "multi" is a list of categorical values
    width: int = 0  # the embedding's width; 0 stands for the model's default
    in_token: bool = False  # whether the history's events carry it too, besides the target

    @property
    def holds_lists(self) -> bool:
        """This is True if an event's value is a row of the store's `field_lists`."""
        return self.kind == "multi" or self.is_vector

    @property
    def has_vocabulary(self) -> bool:
        """This is True if each distinct value of the feature can have an embedding of its own."""
        return self.kind in ("categorical", "multi")

    @property
    def is_vector(self) -> bool:
        """This is True if the model reads the feature as floats, and not as codes."""
        return self.kind in ("vector", "text")

    @property
    def code_of_empty_list(self) -> int:
        """This is the code in the first slot of an empty list.

        It is UNKNOWN for a feature in the tokens, where PADDING would mean that there is no event.
        """
        return UNKNOWN if self.in_token else PADDING


@dataclass(frozen=True)
class Cross:
    """A `Cross` is a combination of fields that gets an embedding table of its own."""

    field: str
    parts: tuple[str, ...]  # the fields that it combines
    width: int


class _Declaration(NamedTuple):
    """These are the parts of `column[:kind][:width]`."""

    column: str
    kind: str  # empty if it is not stated
    width: int  # 0 if it is not stated


def built_in_features(data: DataSettings) -> list[Feature]:
    """Returns the category and the action, each only if the config names a column for it."""
    return [
        Feature(role, data.columns[role], scope, f"data.columns.{role}", in_token=True)
        for role, scope in (("category", "item"), ("action", "context"))
        if data.columns[role]
    ]


def declared_features(data: DataSettings) -> list[Feature]:
    """Returns the features in `data.features.user`, `.item` and `.context`, in that order."""
    token_columns = {plain_name(str(name)) for name in data.features.token}
    features: list[Feature] = []
    for scope in _SCOPES:
        key = f"data.features.{scope}"
        for text in data.features[scope]:
            declaration = _parse_feature(str(text))
            if declaration.kind and declaration.kind not in KINDS:
                raise UserError(
                    f"{key} has {text!r}. Write column[:kind][:width], where kind is one "
                    f"of: {', '.join(KINDS)}."
                )
            feature = Feature(
                field=f"feature_{len(features)}",
                column=declaration.column,
                scope=scope,
                key=key,
                kind=declaration.kind or "categorical",
                width=declaration.width,
                in_token=plain_name(declaration.column) in token_columns,
            )
            features.append(feature)
    _refuse_labels_as_inputs(features, data)
    undeclared = token_columns - {plain_name(feature.column) for feature in features}
    if undeclared:
        raise UserError(
            f"data.features.token names {undeclared.pop()!r}. Declare it in data.features.item or "
            "data.features.context too."
        )
    return features


def _refuse_labels_as_inputs(features: list[Feature], data: DataSettings) -> None:
    """Raises an error if the category or a feature is one of the labels that are predicted."""
    label_columns = {plain_name(str(name)) for name in data.columns.labels}
    inputs = [("data.columns.category", data.columns.category)]
    inputs += [(feature.key, feature.column) for feature in features]
    for key, column in inputs:
        if plain_name(column) in label_columns:
            raise UserError(
                f"{key} has {column!r}, which is among data.columns.labels. An outcome of a row "
                "cannot be its input; as data.columns.action it describes past events alone."
            )


def fields_without_kind(data: DataSettings) -> list[str]:
    """Returns the fields of the features whose declaration states no kind.

    They count as categorical until their values are read. The store has their true kinds.
    """
    texts = (*data.features.user, *data.features.item, *data.features.context)
    return [
        feature.field
        for feature, text in zip(declared_features(data), texts, strict=True)
        if not _parse_feature(str(text)).kind
    ]


def declared_crosses(data: DataSettings, has_category: bool) -> list[Cross]:
    """Returns the crosses in `data.features.crosses`."""
    crossable = _crossable_columns(data, has_category)
    fields = {plain_name(column): field for column, field in crossable.items()}
    crosses = []
    for number, declaration in enumerate(data.features.crosses):
        text, width = _split_width(str(declaration))
        names = [plain_name(name) for name in text.split("*")]
        if len(names) < 2 or not all(name in fields for name in names):
            raise UserError(
                f"data.features.crosses has {declaration!r}. Join with * two or more of: "
                f"{', '.join(crossable)}."
            )
        crosses.append(Cross(f"cross_{number}", tuple(fields[name] for name in names), width))
    return crosses


def _crossable_columns(data: DataSettings, has_category: bool) -> dict[str, str]:
    """Returns the field of each name that a cross may use.

    The user, the item and the category go by their column's name, and also by those three words.
    """
    fields = {data.columns.user: "user", data.columns.item: "item"}
    if has_category:
        fields |= {data.columns.category: "category", "category": "category"}
    fields |= {"user": "user", "item": "item"}
    for feature in declared_features(data):
        if not feature.holds_lists:
            fields[feature.column] = feature.field
    return fields


def _parse_feature(text: str) -> _Declaration:
    rest, width = _split_width(text)
    column, _, kind = rest.partition(":")
    return _Declaration(column, kind, width)


def _split_width(declaration: str) -> tuple[str, int]:
    """Returns a declaration without its trailing `:width`, and that width, or 0 if it has none."""
    text, colon, width = declaration.rpartition(":")
    if not (colon and width.isdecimal()):
        return declaration, 0
    if int(width) > MAX_WIDTH:
        raise UserError(
            f"data.features has {declaration!r}. The limit of a width is {MAX_WIDTH:,}."
        )
    return text, int(width)
