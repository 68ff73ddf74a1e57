"""The features that a config declares, as `column[:kind][:width]` and `column*column[:width]`."""

from dataclasses import dataclass

from bst_jax.core.batch import PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import plain_name
from bst_jax.settings import MAX_WIDTH, DataSettings

KINDS = ("categorical", "numeric", "multi", "vector", "text")


@dataclass(frozen=True)
class Feature:
    field: str  # its name in SQL, batches and parameters; never the user's text
    column: str
    scope: str  # user, item or context
    key: str  # the config key that declares it
    kind: str = "categorical"
    width: int = 0  # 0: the model's default
    in_token: bool = False

    @property
    def holds_lists(self) -> bool:
        """Whether an event's code picks a row of the store's `<field>_lists`."""
        return self.kind == "multi" or self.is_vector

    @property
    def is_vector(self) -> bool:
        return self.kind in ("vector", "text")

    @property
    def code_of_empty_list(self) -> int:
        return UNKNOWN if self.in_token else PADDING  # In a token, padding stands for no event.


@dataclass(frozen=True)
class Cross:
    field: str
    parts: tuple[str, ...]  # fields
    width: int


def built_in_features(data: DataSettings) -> list[Feature]:
    return [
        Feature(role, data.columns[role], scope, f"data.columns.{role}", in_token=True)
        for role, scope in (("category", "item"), ("action", "context"))
        if data.columns[role]
    ]


def declared_features(data: DataSettings) -> list[Feature]:
    features: list[Feature] = []
    in_token = {plain_name(str(name)) for name in data.features.token}
    for scope in ("user", "item", "context"):
        key = f"data.features.{scope}"
        for declaration in data.features[scope]:
            text, width = _split_width(str(declaration))
            column, _, kind = text.partition(":")
            if kind and kind not in KINDS:
                raise UserError(
                    f"{key} has {declaration!r}. Write column[:kind][:width], where kind is one "
                    f"of: {', '.join(KINDS)}."
                )
            field, token = f"feature_{len(features)}", plain_name(column) in in_token
            features.append(Feature(field, column, scope, key, kind or KINDS[0], width, token))
    outcomes = {plain_name(str(name)) for name in data.columns.labels}
    inputs = {"data.columns.category": data.columns.category}
    inputs |= {f.key: f.column for f in features if plain_name(f.column) in outcomes}
    for key, column in inputs.items():
        if plain_name(column) in outcomes:
            raise UserError(
                f"{key} has {column!r}, which is among data.columns.labels. An outcome of a row "
                "cannot be its input; as data.columns.action it describes past events alone."
            )
    if stray := in_token - {plain_name(f.column) for f in features}:
        raise UserError(
            f"data.features.token names {stray.pop()!r}. Declare it in data.features.item or "
            "data.features.context too."
        )
    return features


def fields_without_kind(data: DataSettings) -> list[str]:
    """These count as categorical until their values are read; the store has their true kinds."""
    declarations = (*data.features.user, *data.features.item, *data.features.context)
    return [
        feature.field
        for feature, declaration in zip(declared_features(data), declarations, strict=True)
        if not _split_width(str(declaration))[0].partition(":")[2]
    ]


def declared_crosses(data: DataSettings, has_category: bool) -> list[Cross]:
    columns = {data.columns[role]: role for role in ("user", "item")}
    if has_category:
        columns |= {data.columns.category: "category", "category": "category"}
    columns |= {"user": "user", "item": "item"}
    columns |= {f.column: f.field for f in declared_features(data) if not f.holds_lists}
    fields = {plain_name(column): field for column, field in columns.items()}
    crosses = []
    for number, declaration in enumerate(data.features.crosses):
        text, width = _split_width(str(declaration))
        names = [plain_name(name) for name in text.split("*")]
        if len(names) < 2 or not all(name in fields for name in names):
            raise UserError(
                f"data.features.crosses has {declaration!r}. Join with * two or more of: "
                f"{', '.join(columns)}."
            )
        crosses.append(Cross(f"cross_{number}", tuple(fields[name] for name in names), width))
    return crosses


def _split_width(declaration: str) -> tuple[str, int]:
    text, colon, width = declaration.rpartition(":")
    if not (colon and width.isdecimal()):
        return declaration, 0
    if int(width) > MAX_WIDTH:
        raise UserError(
            f"data.features has {declaration!r}. The limit of a width is {MAX_WIDTH:,}."
        )
    return text, int(width)
