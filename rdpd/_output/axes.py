"""Axes, labels and markers that the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.optional import import_optional

MAX_VECTOR_POINTS = 5000  # larger scatter plots are rasterized, to keep a PDF small


def get_axes(ax: Any) -> Any:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        return import_optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    if not hasattr(ax, "errorbar"):
        raise TypeError(f"ax must be one matplotlib Axes; got {ax!r}. Pass other arguments by name.")
    return ax


def label_axes(ax: Any, xlabel: Any, ylabel: Any) -> Any:
    """Add the axis labels and any legend to `ax`, and return it. A user's dollar signs are not parsed as math."""
    ax.set_xlabel(str(xlabel), parse_math=False)
    ax.set_ylabel(str(ylabel), parse_math=False)
    handles, labels = ax.get_legend_handles_labels()
    if handles:
        handles_by_label = dict(zip(labels, handles))  # fits on the same axes repeat the data's labels
        for text in ax.legend(handles_by_label.values(), handles_by_label, fontsize="small").get_texts():
            text.set_parse_math(False)
    return ax


def format_percent(level: float) -> str:
    return f"{100 * level:.4g}%"


def select_parameter_indices(result_names: Sequence[str], names: str | Sequence[str]) -> list[int]:
    requested = [names] if isinstance(names, str) else list(names)
    if unknown := [name for name in requested if name not in result_names]:
        raise build_unknown_name_error("parameter", unknown[0], result_names)
    return [result_names.index(name) for name in requested]


def scatter_rows(ax: Any, x: Array, y: Array, is_outlier: Array) -> None:
    """Draw the inliers as dots and the outliers as crosses."""
    is_large = len(x) > MAX_VECTOR_POINTS
    area = float(np.clip(2000 / len(x), 2, 14))
    ax.scatter(x[~is_outlier], y[~is_outlier], area, color="0.4", linewidths=0, label="Data", rasterized=is_large)
    if is_outlier.any():
        style = {"marker": "x", "color": "crimson", "linewidths": 1.2, "rasterized": is_large, "zorder": 3}
        ax.scatter(x[is_outlier], y[is_outlier], 2 * area + 6, label="Outliers", **style)


def to_time_coordinates(index: Any, value_count: int) -> Array:
    """Return the horizontal coordinate of each value of a series: its time if `index` has one, or else its position."""
    if hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    if getattr(index, "tz", None) is not None:
        index = index.tz_localize(None)
    return np.asarray(index) if index is not None and index.dtype.kind in "iufM" else np.arange(value_count)


def format_time_axis(ax: Any, x: Array) -> None:
    """Choose ticks that suit dates or integers, if `x` holds either."""
    if x.dtype.kind == "M":
        ax.xaxis.set_major_formatter(
            import_optional("matplotlib.dates", "plot").ConciseDateFormatter(ax.xaxis.major.locator)
        )
    elif x.dtype.kind in "iu":
        ax.locator_params("x", integer=True)
