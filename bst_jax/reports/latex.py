"""Tables in LaTeX. They need no package."""

import re

from bst_jax.reports.text_tables import Rows

_GREEK = r"""\alpha \beta \gamma \delta \epsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu
    \xi o \pi \rho \varsigma \sigma \tau \upsilon \phi \chi \psi \omega""".split()  # noqa: SIM905
_SYMBOLS = {"±": r"\pm", "†": r"^\dagger", "−": "-", "≤": r"\le", "≥": r"\ge", "Δ": r"\Delta"}
_SYMBOLS |= {chr(ord("α") + at): name for at, name in enumerate(_GREEK)}
_SPECIAL = str.maketrans(
    {
        # After a line's end, these two would be read as its argument.
        "[": "{[}",
        "*": "{*}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
    | {symbol: f"${formula}$" for symbol, formula in _SYMBOLS.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)
_SIGN = re.compile(r"(?<![^\s(=])[-+](?=\d)")


def text(words: str) -> str:
    return _SIGN.sub(r"$\g<0>$", " ".join(words.split()).translate(_SPECIAL))


def tabular(rows: Rows) -> str:
    head, *body = (
        " & ".join(map(text, line)) + r" \\" for line in (rows[0], *(r.values() for r in rows))
    )
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def table(rows: Rows, caption: str, name: str) -> str:
    """A float, with the label `tab:` and the name's letters and digits."""
    label = "-".join(re.findall("[a-z0-9]+", name.lower()))
    heading = [rf"\caption{{{text(caption)}}}", rf"\label{{tab:{label}}}", r"\smallskip"]
    style = r"\centering\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}"
    return "\n".join([r"\begin{table}", style, *heading, tabular(rows), r"\end{table}"])
