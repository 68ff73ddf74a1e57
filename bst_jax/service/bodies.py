"""This module defines the JSON that the service's routes take and give, and the limits of a call.

`TrainedModel` reads a text as a file's name wherever it expects a table. So a table here is always
a list of rows or an object of columns, and no field that holds one accepts a text.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_BODY_BYTES = 4_000_000
MAX_ROWS = 10_000  # in each list or table of a call, and in its answer
MAX_USERS = 1000  # of one call of /recommend
MAX_COLUMNS = 200
MAX_ID_LENGTH = 1000  # in characters; it holds for the names of columns too
MAX_TEXT_LENGTH = 10_000  # in characters
MAX_NUMBER = 10**20  # It leaves room for unsigned ids of 64 bits.

_NO_NUL = r"^[^\x00]*$"

Integer = Annotated[int, Field(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Real = Annotated[float, Field(ge=-MAX_NUMBER, le=MAX_NUMBER, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, le=MAX_ROWS)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH, pattern=_NO_NUL)]
Text = Annotated[str, Field(max_length=MAX_TEXT_LENGTH, pattern=_NO_NUL)]
Id = Integer | Name
Time = Integer | Real | Name
Value = Integer | Real | Text | bool | None

_BOUNDED_LIST = Field(max_length=MAX_ROWS, fail_fast=True)


def _with_few_columns(rows: list[dict]) -> list[dict]:
    """Limits the columns of all rows together, since each row gets a cell for each of them."""
    if len(set().union(*rows)) > MAX_COLUMNS:
        raise ValueError(f"The rows should have at most {MAX_COLUMNS} different columns")
    return rows


def _with_few_keys(value: Any) -> Any:
    """Refuses a huge object at once. Pydantic would first describe the fault of each entry."""
    if isinstance(value, dict) and len(value) > MAX_COLUMNS:
        raise ValueError(f"The object should have at most {MAX_COLUMNS} keys")
    return value


_FEW_KEYS = BeforeValidator(_with_few_keys)

Cell = Value | Annotated[list[Value], _BOUNDED_LIST]
Row = Annotated[dict[Name, Cell], _FEW_KEYS]
Rows = Annotated[list[Row], _BOUNDED_LIST, AfterValidator(_with_few_columns)]
Columns = Annotated[dict[Name, Annotated[list[Cell], _BOUNDED_LIST]], _FEW_KEYS]
Table = Rows | Columns
IdsOrTable = Annotated[list[Id], _BOUNDED_LIST] | Table


class Body(BaseModel):
    """This object has no fields."""

    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)
    _limit_the_fields = model_validator(mode="before")(_with_few_keys)

    def arguments(self) -> dict[str, Any]:
        """Returns the fields as keyword arguments, without copying their values."""
        return vars(self)


class _ListOptions(Body):
    """These are the fields that /rank and /recommend share."""

    time: Time | None = None
    """The time of the request, written as in the run's log."""
    history: Table | None = None
    """Events that replace the known histories for this call."""
    exclude: IdsOrTable | None = None
    """Items to leave out, or rows with a user and an item."""
    cap: Count | None = None
    """A list holds at most this many items of one category."""
    cap_by: Name | None = None
    """The column whose values `cap` limits, in place of the category."""


class RankBody(_ListOptions):
    """These are the arguments of `TrainedModel.rank`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"candidates": [17, 42], "user": 3}]})

    candidates: IdsOrTable
    """The items' ids, or a table of items with their features."""
    user: Id | None = None
    """The user's id."""
    context: Row | None = None
    """The request's other columns by name, such as the device."""
    weights: Annotated[dict[Name, Real], _FEW_KEYS] | None = None
    """With several labels, a weight by label. `score` is then their weighted sum."""


class RecommendBody(_ListOptions):
    """These are the arguments of `TrainedModel.recommend`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"users": [3, 4], "k": 5}]})

    users: Id | IdsOrTable
    """A user's id, a list of ids, or a table of users with their features."""
    k: Count = 10
    """The length of each list."""
    seen: Literal["include", "exclude"] | None = None
    """Whether a list may hold the items that its user has had."""
    items: IdsOrTable | None = None
    """The allowed items. By default they are all those that the model knows."""
    details: Table | None = None
    """A table of items, whose columns are added to the answer."""

    @model_validator(mode="after")
    def _limit_the_answer(self) -> Self:
        user_count = _row_count(self.users)
        if user_count > MAX_USERS:
            raise ValueError(f"users should have at most {MAX_USERS:,} rows, not {user_count:,}")
        if user_count * self.k > MAX_ROWS:
            raise ValueError(
                f"users × k should be at most {MAX_ROWS:,}, not {user_count * self.k:,}"
            )
        return self


class ObserveBody(Body):
    """These are the arguments of `TrainedModel.observe`. At least one is needed."""

    events: Rows = Field(default_factory=list)
    """Rows with the columns of the run's log, and optionally an `event_id`."""
    clicks: Rows = Field(default_factory=list)
    """Rows like those of the run's `data.clicks_path`. Each labels its impression."""

    @model_validator(mode="after")
    def _require_a_table(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("Give `events`, `clicks` or both")
        return self


class ForgetBody(Body):
    """This names the user to forget."""

    user: Integer | Annotated[Text, Field(min_length=1)]
    """The user's id."""


class Items(BaseModel):
    """These are the rows of the table that the method returns, with each user's best item first."""

    items: list[dict[str, Any]]


class Observed(BaseModel):
    """These are the numbers of rows that the call has brought, which are now on disk."""

    events: int
    clicks: int


class Refusal(BaseModel):
    """This says why a call was refused. Such a call has changed nothing."""

    detail: str


def _row_count(given: Any) -> int:
    """Returns the number of rows of an id, a list or an object of columns."""
    if isinstance(given, dict):
        return max(map(len, given.values()), default=0)
    return len(given) if isinstance(given, list) else 1


def describe_errors(errors: Sequence[Mapping[str, Any]], body: Any) -> str:
    """Returns one sentence on the first fault of a body, given Pydantic's errors for it.

    Pydantic reports a value once for each type that its field allows. The most telling error is
    about a value of the right type, or else lies deepest in the body.
    """
    if errors[0]["type"] == "json_invalid":
        position = errors[0]["loc"][-1]
        return f"The body is not valid JSON: {errors[0]['ctx']['error']} at character {position}."

    in_first_field = [error for error in errors if error["loc"][:2] == errors[0]["loc"][:2]]
    of_right_type = [error for error in in_first_field if not error["type"].endswith("_type")]
    faults = [
        (_path_in(body, error), error["msg"]) for error in of_right_type[:1] or in_first_field
    ]
    path = max((path for path, _ in faults), key=_depth)
    messages = [message for other_path, message in faults if other_path == path]
    message = " or ".join(dict.fromkeys(messages)).replace(" or Input should be a valid", " or")
    message = message.removeprefix("Value error, ")
    message = message.replace(f"match pattern '{_NO_NUL}'", "have no NUL character")
    # `repr` escapes a lone surrogate in a key, which the answer could not be encoded with.
    place = "".join(f"[{step!r:.80}]" for step in path)
    return f"body{place}: {message}."


def _path_in(body: Any, error: Mapping[str, Any]) -> list[str | int]:
    """Returns the keys and indices that lead to an error. Its `loc` also holds names of types."""
    steps = error["loc"][1:]
    if error["type"] == "missing":
        return list(steps)
    path = []
    for step in steps:
        is_index = isinstance(body, list) and isinstance(step, int)
        if is_index or (isinstance(body, dict) and step in body):
            path.append(step)
            body = body[step]
        elif step == "[key]":
            break
    return path


def _depth(path: list[str | int]) -> tuple[int, list[int]]:
    """Returns how far the validation came: into how many levels, and to which rows."""
    return len(path), [step for step in path if isinstance(step, int)]
