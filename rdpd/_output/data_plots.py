"""Plots of a fit against its data."""

from typing import Any

import numpy as np

from rdpd._core.data import RowData
from rdpd._output.axes import format_percent, format_time_axis, get_axes, label_axes, scatter_rows, to_time_coordinates
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.lazy import build_dask_error
from rdpd._utils.validation import read_vector

CURVE_POINT_COUNT = 200
MAX_DENSITY_COUNT = 10


def _check_scalar_response(model: Any, plot_name: str) -> None:
    if model.outcomes is not None:
        raise TypeError(
            f"{plot_name} needs a response that is one number a row, which a {model.family.name} model lacks."
        )


def _get_responses(model: Any, plot_name: str) -> Array:
    if model.data.is_partitioned:
        raise build_dask_error(plot_name, "it draws every row")
    return model.data.y[-model.rows :]


def _select_observed_rows(model: Any) -> Any:
    """Return an index of the rows that have a response, which a series may lack at some times."""
    return ~model.data.is_missing[-model.rows :] if hasattr(model.data, "is_missing") else slice(None)


def _select_abscissa(model: Any, x: Any) -> tuple[Array | None, str, bool]:
    """Return each row's horizontal coordinate, the axis label, and whether the fit depends on that coordinate alone.

    Coordinates of None stand for the fitted values.
    """
    if x is not None and not isinstance(x, str):
        values = read_vector(x, "x").values
        if len(values) != model.rows:
            raise ValueError(f"x must be a column's name, or a value for each of {model.rows} rows; got {len(values)}.")
        return values, getattr(x, "name", None) or "x", False
    if not isinstance(model.data, RowData) or "X" not in model.data.rows.matrices:
        if x is not None:
            raise build_unknown_name_error("column", x, [])
        if model.postestimation.forecast:
            return to_time_coordinates(model.index, model.rows), "Time", False
        return np.arange(model.rows), "Row", False
    rows = model.data.rows
    X = rows.matrices["X"]
    names = model.spec.predictor.column_names["X"] or [f"x{j}" for j in range(X.shape[1])]
    if x is None and len(names) != 1:
        return None, "Fitted value", False
    name = names[0] if x is None else x
    if name not in names and f"s({name})" in names:
        name = f"s({name})"
    if name not in names:
        raise build_unknown_name_error("column", name, names)
    has_other_inputs = (
        model.spec.predictor.formulas or len(rows.matrices) > 1 or rows.offset is not None or rows.trials is not None
    )
    return X[:, names.index(name)], name, len(names) == 1 and not has_other_inputs


def plot_fit(
    result: Any,
    x: Any = None,
    level: float = 0.95,
    kind: str | None = None,
    *,
    ax: Any = None,
    label: str | None = None,
) -> Any:
    """Plot the data with the outliers marked, the fit, and its band if the result has one.

    Parameters
    ----------
    x : str or array_like of shape (rows,), optional
        A column's name, or a value for each row. The default is the only column, the time, or else the fitted value.
    level : float
        The probability of the band.
    kind : {"observation", "mean"}, optional
        As in `predict_interval`. The default is ``"mean"`` in quantile and 0/1 models, and otherwise ``"observation"``.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.
    label : str, optional
        The fit's name in the legend.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    if kind not in (None, "observation", "mean"):
        raise build_unknown_name_error("kind", kind, ["observation", "mean"])
    model = result.model
    quantiles = getattr(result, "quantiles", ())
    _check_scalar_response(model, "plot_fit")
    y = _get_responses(model, "plot_fit")
    row_x, xlabel, is_only_input = _select_abscissa(model, x)
    if row_x is None:
        row_x = np.asarray(result.predict()).reshape(len(y), -1).mean(1)
    grid = np.linspace(row_x.min(), row_x.max(), CURVE_POINT_COUNT) if is_only_input else None
    curve_x = row_x if grid is None else grid
    order = curve_x.argsort(kind="stable")
    curves = np.asarray(result.predict(grid)).reshape(len(curve_x), -1)
    if result.fitted.samples:
        kind = kind or ("mean" if hasattr(model, "quantile") or model.family.name == "bernoulli" else "observation")
        limits = result.predict_interval(grid, level, kind)
    else:
        kind = "mean"
        limits = result.band(grid, level) if model.postestimation.band else np.empty(0)
    bands = np.asarray(limits).reshape(len(curve_x), -1, 2)
    subject = "the fit" if kind == "mean" else "a new value"
    band_label = "" if label or quantiles else f"{format_percent(level)} band for {subject}"
    linewidth = 1 if model.postestimation.forecast else 1.5
    ax = get_axes(ax)
    observed = _select_observed_rows(model)
    scatter_rows(ax, row_x[observed], y[observed], np.asarray(result.outliers())[-model.rows :][observed])
    for k, curve in enumerate(curves.T):
        curve_label = f"{label or 'Quantile'} {quantiles[k]:g}" if quantiles else label or "Fit"
        (line,) = ax.plot(curve_x[order], curve[order], label=curve_label, linewidth=linewidth)
        if k < bands.shape[1]:
            ax.fill_between(
                curve_x[order], *bands[order, k].T, color=line.get_color(), alpha=0.2, lw=0, label=band_label
            )
    format_time_axis(ax, row_x)
    return label_axes(ax, xlabel, "Response")


def plot_weights(result: Any, *, ax: Any = None) -> Any:
    """Plot each row's weight against its residual, with the outliers marked.

    For classes, the residual is the probability of any class but the observed one.

    Parameters
    ----------
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    model = result.model
    y = _get_responses(model, "plot_weights")
    predictions = np.asarray(result.predict())
    if model.outcomes is not None and y.ndim == 1:
        residuals = 1 - predictions[np.arange(len(y)), y.astype(np.intp)]
    else:
        _check_scalar_response(model, "plot_weights")
        residuals = y - predictions.reshape(len(y), -1).mean(1)
    ax = get_axes(ax)
    observed = _select_observed_rows(model)
    weights, flags = (np.asarray(values)[-model.rows :][observed] for values in (result.weights, result.outliers()))
    scatter_rows(ax, residuals[observed], weights, flags)
    ax.set_ylim(-0.05, 1.05)
    return label_axes(ax, "Residual", "Weight")


def plot_predictive(
    posterior: Any, X: Any = None, loss: str = "squared", *, ax: Any = None, clean: bool = False, **data: Any
) -> Any:
    """Plot the density of a new observation. If all rows have the same one, it is drawn over the data's histogram.

    Parameters
    ----------
    X : array_like of shape (rows, columns), optional
        Up to ten new rows, as in `predictive`.
    loss : {"squared", "absolute", "hellinger", "zero-one"}
        As in `predictive`.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.
    clean : bool
        As in `predictive`.
    **data
        As in `predictive`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    model = posterior.model
    _check_scalar_response(model, "plot_predictive")
    y = np.empty(0) if model.data.is_partitioned else posterior.fitted.responses
    is_discrete = model.family.is_discrete
    rows = posterior.fitted.read_rows({"X": X, **data})
    if len(rows) > MAX_DENSITY_COUNT and any(posterior.fitted.state.problem.likelihood.predictor.varies):
        raise ValueError(f"plot_predictive draws up to {MAX_DENSITY_COUNT} rows; got {len(rows)}. Pass a few new rows.")
    predictive = posterior.predictive(X, loss, clean=clean, **data)
    extremes = np.ravel(predictive.interval(0.995))
    if not predictive.shape:  # include the outliers, unless the density would then be too narrow to see
        extremes = np.append(extremes, y[np.abs(y - extremes.mean()) < 3 * np.ptp(extremes)])
    grid = np.linspace(extremes.min(), extremes.max(), 2 * CURVE_POINT_COUNT)
    grid = np.unique(grid.round()) if is_discrete else grid
    densities = predictive.pdf(grid[:, None])
    ax = get_axes(ax)
    if len(y) and not predictive.shape and not ax.patches:
        if is_discrete:
            bin_width = np.ceil((np.ptp(grid) + 1) / 80)
            edges = np.arange(grid[0] - 0.5, grid[-1] + bin_width, bin_width)
        else:
            bin_count = int(np.clip(2 * np.sqrt(len(y)) * np.ptp(grid) / np.ptp(extremes[:2]).clip(1e-300), 10, 80))
            edges = np.linspace(grid[0], grid[-1], bin_count + 1)
        frequencies = np.ones(len(y)) if model.data.frequencies is None else model.data.frequencies
        heights = np.histogram(y, edges, weights=frequencies)[0] / (frequencies.sum() * np.diff(edges))
        ax.stairs(heights, edges, fill=True, color="0.85", label="Data")
    for row_name, density in zip(range(len(rows)) if rows.index is None else rows.index, densities.T):
        label = f"Row {row_name}" if predictive.shape else f"α = {posterior.alpha:g}, {loss} loss"
        ax.plot(grid, density, marker="." if is_discrete else "", label=label)
    return label_axes(ax, "Response", "Probability" if is_discrete else "Density")


def plot_forecast(
    result: Any, steps: int = 10, level: float = 0.95, *, history: int = 100, ax: Any = None, **future: Any
) -> Any:
    """Plot the last values of a series with the outliers marked, then the `forecast` and its band.

    For a `MarkovChain`, the plot shows each state's probability at the coming steps.

    Parameters
    ----------
    steps : int
        As in `forecast`.
    level : float
        As in `forecast`.
    history : int
        The number of past values.
    ax : matplotlib.axes.Axes, optional
        The default is a new figure.
    **future
        As in `forecast`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes.
    """
    if not isinstance(history, int | np.integer) or history < 1:
        raise ValueError(f"history must be a positive whole number; got {history!r}.")
    forecast = result.forecast(steps, level, **future)
    series = result.model.data.series
    future_x = to_time_coordinates(forecast.index, steps)
    is_chain = hasattr(result, "transition_matrix")
    ax = get_axes(ax)
    if not is_chain:
        past_x = to_time_coordinates(series.index, len(series.values))
        if forecast.index.name == "step" or series.index is None or series.index.dtype.kind == "m":
            past_x = np.arange(1 - len(past_x), 1)
            future_x = np.arange(1, steps + 1)
        ax.plot(past_x[-history:], series.values[-history:], color="0.7", linewidth=0.8, zorder=0.5)
        scatter_rows(ax, past_x[-history:], series.values[-history:], np.asarray(result.outliers())[-history:])
    means, lower, upper = (np.asarray(forecast[key]).reshape(steps, -1) for key in ("mean", "lower", "upper"))
    for k, name in enumerate(result.model.states if is_chain else ["Forecast"]):
        (line,) = ax.plot(future_x, means[:, k], marker="." if steps < 4 else "", label=str(name))
        style = {"color": line.get_color(), "alpha": 0.2, "label": "" if is_chain else f"{format_percent(level)} band"}
        if steps > 1:
            ax.fill_between(future_x, lower[:, k], upper[:, k], linewidth=0, **style)
        else:
            ax.vlines(future_x, lower[:, k], upper[:, k], linewidth=5, **style)
    format_time_axis(ax, future_x)
    xlabel = "Steps ahead" if forecast.index.name == "step" else "Time"
    return label_axes(ax, xlabel, "Probability" if is_chain else "Value")
