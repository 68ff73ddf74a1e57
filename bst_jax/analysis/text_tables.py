"""Tables, as rows of text by column title, for a terminal, Markdown and LaTeX."""

import re

Rows = list[dict[str, str]]
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
} | {character: f"\\{character}" for character in "&%$#_{}"}


def plain(rows: Rows) -> str:
    lines = _lines(rows)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def markdown(rows: Rows) -> str:
    lines = [[re.sub(r"([\\|<*`\[])", r"\\\1", cell) for cell in line] for line in _lines(rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def latex(rows: Rows) -> str:
    head, *body = (
        " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in line) + r" \\"
        for line in _lines(rows)
    )
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def without_empty_columns(rows: Rows) -> Rows:
    return [{k: cell for k, cell in row.items() if any(r[k] for r in rows)} for row in rows]


def _lines(rows: Rows) -> list[list[str]]:
    return [list(rows[0]), *(list(row.values()) for row in rows)]
