"""Users' text stays text in tables, figures and spreadsheets."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bst_jax.reports import latex, pages, text_tables

pytestmark = pytest.mark.figures


@given(st.lists(st.sampled_from([*"a_*`[]()|\\$~#-&!", " ", "<script>", "&amp;"]), min_size=1))
def test_markdown_shows_a_cell_as_it_is(pieces):
    text = " ".join("".join(pieces).split())
    page = (
        MarkdownIt().enable(["table", "strikethrough"]).render(text_tables.markdown([{"a": text}]))
    )
    (cell,) = re.findall("<td[^>]*>(.*)</td>", page)
    assert "<" not in cell and html.unescape(cell) == text


@pytest.mark.parametrize("name", ["[a]", "*a"])
def test_a_latex_row_is_no_argument_of_the_line_end_before_it(name):
    assert not re.search(r"\\\\\s*[\[*]", latex.tabular([{"x": "first"}, {"x": name}]))


def test_latex_sets_signs_as_mathematics_and_keeps_hyphens():
    assert latex.text("ML-100K 1e-05 -0.1 (+0.2)†") == r"ML-100K 1e-05 $-$0.1 ($+$0.2)$^\dagger$"
    assert latex.text("α≤ω") == r"$\alpha$$\le$$\omega$"


def test_a_formula_is_quoted_and_a_negative_number_is_not():
    cells = map(text_tables.spreadsheet_cell, ["=1+1", "@a", "-a", "-0.5", -1, "a=b"])
    assert list(cells) == ["'=1+1", "'@a", "'-a", "-0.5", -1, "a=b"]


def test_dollar_signs_in_a_figure_are_no_mathematics():
    axes = pages.new_axes("price_$ and cost_$", "")
    assert "price_$ and cost_$" in pages.as_svg(axes)
