"""Tables, as rows of text by column title, for a terminal, Markdown and spreadsheets."""

import html
import re

Rows = list[dict[str, str]]
# A spreadsheet runs a cell that starts like a formula, unless it is a number.
FORMULA = r"^(?:[\t\r]|\s*[-+=@][\s\S])"
NUMBER = r"^ *[-+]?[0-9.,]+([eE][-+]?[0-9]+)?\s*$"


def plain(rows: Rows) -> str:
    lines = _lines(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def markdown(rows: Rows) -> str:
    lines = [list(map(markdown_text, line)) for line in _lines(rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def markdown_text(text: str) -> str:
    """One line that shows as it is. An underscore inside a word marks nothing."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\|*`\[$~]|(?<![^\W_])_|_(?![^\W_])|^([-+](?= )|#)", r"\\\g<0>", line)


def spreadsheet_cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    runs = re.match(FORMULA, value) and not re.match(NUMBER, value)
    # Before Python 3.13, `csv` may leave a carriage return unquoted, where it would start a row.
    return re.sub(r"\r\n?", "\n", f"'{value}" if runs else value)


def listed(names: list[str]) -> str:
    """The names as in a sentence: a, b and c."""
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def without_empty_columns(rows: Rows) -> Rows:
    return [{k: cell for k, cell in row.items() if any(r[k] for r in rows)} for row in rows]


def _lines(rows: Rows) -> list[list[str]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]
