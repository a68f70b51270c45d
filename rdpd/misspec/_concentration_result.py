"""The result of a concentration study."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rdpd._output.axes import get_axes, label_axes
from rdpd._utils.arrays import Array
from rdpd._utils.optional import import_optional

if TYPE_CHECKING:
    import pandas as pd

BOOTSTRAP_RESAMPLE_COUNT = 200


def _compute_quantile(log_masses: Array, probability: float) -> Array:
    """Return the quantile over replications at each size, without interpolation, since values can be -inf."""
    return np.quantile(log_masses, probability, axis=-1, method="inverted_cdf")


def _fit_exponential_decay(sizes: Array, log_masses: Array) -> tuple[float, float]:
    """Return the least-squares rate and intercept of the log median mass, or NaN with fewer than two finite medians."""
    medians = _compute_quantile(log_masses, 0.5)
    is_finite = np.isfinite(medians)
    if is_finite.sum() < 2:
        return np.nan, np.nan
    slope, intercept = np.polyfit(sizes[is_finite], medians[is_finite], 1)
    return round(float(-slope), 14) + 0.0, float(intercept)  # adding 0.0 converts -0.0 to 0.0


@dataclass(frozen=True, eq=False)
class Concentration:
    """The simulated posterior mass outside a ball around f*, as returned by `concentration`.

    The paper's results hold for almost every sequence of data, so `rate` is that of the median mass. The mean mass
    decreases more slowly, since rare samples dominate it.

    Attributes
    ----------
    sizes : ndarray of shape (size_count,)
        The sample sizes, in increasing order.
    radius : float
        The radius of the ball.
    log_masses : ndarray of shape (size_count, replications)
        The log of the posterior mass outside the ball.
    distances : ndarray of shape (size_count, replications)
        The posterior mean of the distance from f*.
    centre : dict, array_like or None
        The specified or estimated center of the ball; None with a projection or a distance function.
    """

    sizes: Array
    radius: float
    log_masses: Array
    distances: Array
    centre: Any = None

    @property
    def masses(self) -> Array:
        """The posterior mass outside the ball, as an ndarray of shape (size_count, replications)."""
        return np.exp(self.log_masses)

    @property
    def rate(self) -> float:
        """The least-squares estimate of c in ``median mass = A exp(-c n)``, as a float.

        Sizes at which the median replication has no draw outside the ball are excluded. The rate is NaN if fewer than
        two sizes remain.
        """
        return _fit_exponential_decay(self.sizes, self.log_masses)[0]

    @cached_property
    def rate_se(self) -> float:
        """The Monte Carlo standard error of `rate`, as a float, from a bootstrap of the replications."""
        replication_count = self.log_masses.shape[1]
        resamples = np.random.default_rng(0).integers(
            replication_count, size=(BOOTSTRAP_RESAMPLE_COUNT, replication_count)
        )
        rates = [_fit_exponential_decay(self.sizes, self.log_masses[:, indices])[0] for indices in resamples]
        return float(np.nanstd(rates)) if replication_count > 1 and np.isfinite(self.rate) else np.nan

    def summary(self) -> "pd.DataFrame":
        """Return the statistics of the replications at each sample size.

        Returns
        -------
        pandas.DataFrame of shape (size_count, 4)
            The median mass, the mean mass, the standard error of that mean, and the median of `distances`.
        """
        import pandas as pd

        columns = {
            "median mass": np.exp(_compute_quantile(self.log_masses, 0.5)),
            "mean mass": self.masses.mean(1),
            "se": self.masses.std(1) / np.sqrt(self.log_masses.shape[1] - 1 or np.nan),
            "distance": np.median(self.distances, 1),
        }
        return pd.DataFrame(columns, pd.Index(self.sizes, name="n"))

    def plot(self, ax: Any = None, label: str | None = None) -> Any:
        """Plot the median mass on a log scale, with the replications' interquartile range and the fitted line.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on.
        label : str, optional
            The name of this study in the legend.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        ax = get_axes(ax)
        # Base-10 logs are plotted on a linear axis, because the masses can underflow.
        lower, median, upper = (_compute_quantile(self.log_masses, level) / np.log(10) for level in (0.25, 0.5, 0.75))
        has_mass = np.isfinite(median)
        sizes = self.sizes[has_mass]
        rate, intercept = _fit_exponential_decay(self.sizes, self.log_masses)
        y_min = min(median[has_mass].min(initial=0), lower[np.isfinite(lower)].min(initial=0)) - 0.5
        rate_text = f"rate {rate:.3g}" if np.isfinite(rate) else "no rate"
        (markers,) = ax.plot(
            sizes, median[has_mass], "o", label=f"{label}: {rate_text}" if label else f"Median, {rate_text}"
        )
        color = markers.get_color()
        ax.fill_between(self.sizes, lower.clip(y_min), upper.clip(y_min), color=color, alpha=0.2, linewidth=0)
        ax.plot(sizes, (intercept - rate * sizes) / np.log(10), "--", color=color, linewidth=1)
        if not has_mass.all():
            ax.plot(
                self.sizes[~has_mass],
                np.full((~has_mass).sum(), y_min),
                "v",
                color=color,
                mfc="none",
                label="None outside",
            )
        ax.update_datalim([(self.sizes[0], -1.0), (self.sizes[0], 0.0)])  # include at least two integer ticks
        ax.autoscale_view()
        ax.yaxis.set_major_locator(import_optional("matplotlib.ticker", "plot").MaxNLocator(integer=True))
        ax.yaxis.set_major_formatter(lambda exponent, _: f"$10^{{{exponent:g}}}$")
        return label_axes(ax, "Sample size", f"Posterior mass beyond {self.radius:g}")

    def __repr__(self) -> str:
        rate_text = f"rate {self.rate:.4g} (se {self.rate_se:.2g})"
        if np.isnan(self.rate):
            rate_text = "no rate, as the median mass is positive at fewer than two sizes; use smaller sizes or radius"
        heading = f"Posterior mass beyond {self.radius:g}, {self.log_masses.shape[1]} replications; {rate_text}"
        return f"{heading}\n{self.summary().to_string(float_format='{:.3g}'.format)}"
