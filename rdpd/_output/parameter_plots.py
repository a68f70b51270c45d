"""Plots of parameters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rdpd._output.axes import format_percent, get_axes, label_axes, select_parameter_indices


def plot_intervals(
    result: Any,
    names: str | Sequence[str] | None = None,
    level: float = 0.95,
    *,
    ax: Any = None,
    label: str | None = None,
) -> Any:
    """Plot each parameter's estimate or posterior median, with its 50% and `level` intervals.

    Parameters
    ----------
    names : str or list of str, optional
        The parameters to plot. The default is all.
    level : float
        The probability of the outer intervals.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure. Results on the same axes are aligned by name, each a little below the last.
    label : str, optional
        The result's name in the legend.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    indices = select_parameter_indices(result.names, result.names if names is None else names)
    inner_level = min(level, 0.5)
    outer_limits = result.interval(level)[indices]
    centers = (result.median() if result.fitted.samples else result.params)[indices]
    ax = get_axes(ax)
    previous_result_count = sum(line.get_gid() == "rdpd-intervals" for line in ax.lines)
    tick_labels = [tick.get_text() for tick in ax.get_yticklabels()] if previous_result_count else []
    tick_labels += [result.names[j] for j in indices if result.names[j] not in tick_labels]
    shift = 0.6 * previous_result_count / (previous_result_count + 2)
    y = np.array([tick_labels.index(result.names[j]) for j in indices]) + shift
    (points,) = ax.plot(centers, y, "o", label=label, gid="rdpd-intervals", markerfacecolor="white", zorder=3)
    ax.hlines(y, *outer_limits.T, color=points.get_color(), linewidth=1.2)
    ax.hlines(y, *result.interval(inner_level)[indices].T, color=points.get_color(), linewidth=3.5)
    ax.set_yticks(range(len(tick_labels)), tick_labels, parse_math=False)
    ax.set_ylim(len(tick_labels) - 0.5 + shift, -0.5)
    return label_axes(ax, f"Value, with {format_percent(inner_level)} and {format_percent(level)} intervals", "")


def plot_path(path: Any, names: str | Sequence[str] | None = None, level: float = 0.95, *, ax: Any = None) -> Any:
    """Plot posterior means and intervals against alpha.

    Parameters
    ----------
    names : str or list of str, optional
        The parameters to plot. The default is all but the intercept.
    level : float
        The probability of the intervals.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    all_names = path[path.alphas[0]].names
    default_names = [name for name in all_names if name != "Intercept"] or all_names
    indices = select_parameter_indices(all_names, default_names if names is None else names)
    means = np.array([posterior.mean() for posterior in path])
    limits = np.array([posterior.interval(level) for posterior in path])
    ax = get_axes(ax)
    for j in indices:
        # Matplotlib omits a label with a leading underscore from the legend.
        label = f" {all_names[j]}" if all_names[j].startswith("_") else all_names[j]
        (line,) = ax.plot(path.alphas, means[:, j], marker=".", label=label)
        ax.fill_between(path.alphas, *limits[:, j].T, color=line.get_color(), alpha=0.2, linewidth=0)
    return label_axes(ax, "α", f"Posterior mean and {format_percent(level)} interval")
