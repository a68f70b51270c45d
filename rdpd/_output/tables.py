"""A result's table, as text or as HTML. A table is a list of columns of text, each of which begins with its title."""

import html
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rdpd._utils.arrays import Array

FIXED_FORMATS = {"se": ".3g", "sd": ".3g", "ess": ".0f", "rhat": ".2f"}


def format_cells(names: Sequence[str], columns: Mapping[str, Array]) -> list[list[str]]:
    """Format `columns` with enough digits to show the uncertainty; the first two are the estimates and their errors."""
    estimates, errors, *_ = columns.values()
    digit_counts = np.nan_to_num(np.log10(np.abs(estimates) / errors) + 3.5, nan=4).clip(4, 15).astype(int)
    return [["", *names]] + [
        [title, *(format(value, FIXED_FORMATS.get(title, f".{count}g")) for value, count in zip(column, digit_counts))]
        for title, column in columns.items()
    ]


def format_text_table(heading: str, columns: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, cells)) for cells in columns]
    lines = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in zip(*columns)]
    return "\n".join([heading, *lines])


def _escape_text(text: str) -> str:
    # MathJax can't pair dollar signs that lie in separate elements.
    return html.escape(text).replace("$", "<span>$</span>")


def _format_elements(tag: str, texts: Iterable[str]) -> str:
    return "".join(f"<{tag}>{_escape_text(text)}</{tag}>" for text in texts)


def format_html_table(heading: str, columns: Sequence[Sequence[str]]) -> str:
    titles, *rows = zip(*columns)
    body = "".join(f"<tr>{_format_elements('th', row[:1])}{_format_elements('td', row[1:])}</tr>" for row in rows)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{"<br/>".join(map(_escape_text, heading.splitlines()))}</p>'
        f'<table class="dataframe"><thead><tr>{_format_elements("th", titles)}</tr></thead><tbody>{body}</tbody>'
        "</table></div>"
    )
