"""This module formats tables for a terminal, for Markdown and for spreadsheets."""

import html
import re

# A table is a list of rows. Each row maps the columns' titles to its cells, in the same order.
Rows = list[dict[str, str]]

# A spreadsheet runs a cell that starts like a formula, unless the cell is a number.
FORMULA = r"^(?:[\t\r]|\s*[-+=@][\s\S])"
NUMBER = r"^ *[-+]?[0-9.,]+([eE][-+]?[0-9]+)?\s*$"

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\|*`\[$~]                 # a character that is special anywhere
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore at the start or the end of a word
    | ^([-+](?=[ ])|\#)         # the start of a list or a heading
    """,
    re.VERBOSE,
)


def plain(rows: Rows) -> str:
    """Formats a table for a terminal, with its columns padded to equal widths."""
    lines = _titles_and_cells(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ["  ".join(map(str.ljust, line, widths)) for line in lines]
    return "\n".join(line.rstrip() for line in padded)


def markdown(rows: Rows) -> str:
    """Formats a table as Markdown."""
    lines = [list(map(markdown_text, line)) for line in _titles_and_cells(rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    """Escapes text so that Markdown shows it as it is, on one line."""
    one_line = " ".join(text.split())
    without_html = html.escape(one_line, quote=False)
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", without_html)


def spreadsheet_cell(value: object) -> object:
    """Returns a value for a CSV cell. Text that a spreadsheet would run gets an apostrophe."""
    if not isinstance(value, str):
        return value
    is_formula = re.match(FORMULA, value) and not re.match(NUMBER, value)
    text = f"'{value}" if is_formula else value
    # Before Python 3.13, `csv` may leave a carriage return unquoted, where it would start a row.
    return re.sub(r"\r\n?", "\n", text)


def listed(names: list[str]) -> str:
    """Joins names as a sentence would: "a, b and c"."""
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def without_empty_columns(rows: Rows) -> Rows:
    """Returns the table without the columns whose cells are all empty."""
    used_titles = {title for row in rows for title, cell in row.items() if cell}
    return [{title: cell for title, cell in row.items() if title in used_titles} for row in rows]


def _titles_and_cells(rows: Rows) -> list[list[str]]:
    titles = list(rows[0])
    return [titles] + [list(row.values()) for row in rows]
