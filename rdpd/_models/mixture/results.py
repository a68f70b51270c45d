"""The members that only a mixture's results have."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from rdpd._models.mixture.density import MixtureDensity, MixturePredictive, evaluate_in_chunks
from rdpd._models.mixture.strategy import FittedMixture
from rdpd._output.axes import format_percent, get_axes, label_axes
from rdpd._results.estimate import Estimate
from rdpd._results.posterior import Posterior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.labeling import attach_index
from rdpd._utils.probability import check_probability


def format_atom_cells(mixture: MixtureDensity) -> list[list[str]]:
    """Return a table's columns of indices, atoms and masses, with enough digits to resolve 0.001 of the scale."""
    digit_counts = (np.log10(np.abs(mixture.atoms) + mixture.scales) - np.log10(mixture.scales) + 4).clip(4, 15)
    return [
        ["", *map(str, range(len(mixture.atoms)))],
        ["loc", *(f"{atom:.{int(digit_count)}g}" for atom, digit_count in zip(mixture.atoms, digit_counts))],
        ["mass", *(f"{mass:.3g}" for mass in mixture.masses)],
    ]


def _plot_density(ax: Any, density: MixtureDensity, y: Array, label: str) -> tuple[Array, Any]:
    """Plot `density` over a histogram of `y`, and return the curve's abscissas and color."""
    lower, upper = np.quantile(y, [0.005, 0.995])
    margin = max(0.15 * (upper - lower), 1.5 * np.median(density.scales) * density.component.width)
    z = np.linspace(lower - margin, upper + margin, 400)
    counts, edges = np.histogram(y, int(np.clip(2 * np.sqrt(len(y)), 10, 80)), (z[0], z[-1]))
    ax.stairs(counts / (len(y) * np.diff(edges)), edges, fill=True, color="0.85", label="Data")
    (line,) = ax.plot(z, density.pdf(z), label=label)
    ax.set_xlim(z[0], z[-1])
    return z, line.get_color()


class MixtureEstimate(Estimate):
    """The nonparametric maximum likelihood mixture. It has no standard errors or intervals.

    Parameters
    ----------
    model : Mixture
        The model that was fitted.
    fitted : FittedMixture
        Its specification, data and fitted state.

    Attributes
    ----------
    distribution : MixtureDensity
        The fitted density, with the methods of a frozen scipy.stats distribution.
    atoms, masses : ndarray of shape (atoms,)
        The components' locations and probabilities.
    scale : float
        The components' common scale.
    gap : float
        No mixture at that scale has a log likelihood more than `gap` above `loglik`.
    """

    def __init__(self, model: Any, fitted: FittedMixture) -> None:
        super().__init__(model, fitted)
        self.distribution: MixtureDensity = fitted.state.distribution
        self.atoms = self.distribution.atoms
        self.masses = self.distribution.masses
        self.scale = float(self.distribution.scales[0])
        self.gap = fitted.state.gap

    @property
    def params(self) -> Array:
        """ndarray of shape (parameters,): The atoms, their masses, and the scale if it was estimated."""
        return np.concatenate([self.atoms, self.masses, [] if self.model.scale else [self.scale]])

    @cached_property
    def loglik(self) -> float:
        """float: The log likelihood."""
        return float(self.distribution.logpdf(self.model.y).sum())

    def locations(self) -> Any:
        """Compute each row's expected location given its value: the empirical Bayes estimate.

        Returns
        -------
        ndarray of shape (rows,)
            The locations.
        """
        kernel = self.model.component.build_kernel()
        center = self.atoms[self.masses.argmax()]

        def compute_means(chunk: Array) -> Array:
            log_table = kernel.compute_log_density_table(chunk, self.atoms, self.scale)
            responsibilities = self.masses[:, None] * np.exp(log_table - log_table.max(0))
            return center + (self.atoms - center) @ responsibilities / responsibilities.sum(0)

        return attach_index(evaluate_in_chunks(compute_means, self.model.y, 4096), self.model.index)

    def plot(self, ax: Any = None) -> Any:
        """Plot the fitted density over a histogram of the data, with the atoms marked by mass.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The default is a new figure's.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        ax = get_axes(ax)
        z, color = _plot_density(ax, self.distribution, self.model.y, "Fitted density")
        is_visible = (self.atoms >= z[0]) & (self.atoms <= z[-1])
        style = {"color": color, "marker": "^", "label": "Atoms", "zorder": 3, "clip_on": False}
        ax.scatter(self.atoms[is_visible], np.zeros(is_visible.sum()), 10 + 200 * self.masses[is_visible], **style)
        return label_axes(ax, self.model.name, "Density")

    def _compute_columns(self, level: float) -> dict[str, Array]:
        return {"estimate": self.params}

    def _format_table(self, formatter: Callable[[str, list[list[str]]], str]) -> str:
        heading = f"{self._format_title()}; scale {self.scale:.4g}, log likelihood {self.loglik:.6g}"
        return formatter(heading, format_atom_cells(self.distribution))


class MixturePosterior(Posterior):
    """Draws of a Dirichlet-process mixture.

    Components have no fixed identity, so `draws` holds what doesn't depend on their labels: the mean and sd of the
    mixing distribution, the scale and concentration unless they are known, and the number of clusters among the rows.

    Parameters
    ----------
    model : Mixture
        The model that was sampled.
    fitted : FittedMixture
        Its specification, data and draws.

    Attributes
    ----------
    atoms, masses : ndarray of shape (chains, draws, atoms)
        The mixing distribution. Unused atoms have zero mass.
    """

    fitted: FittedMixture

    def __init__(self, model: Any, fitted: FittedMixture) -> None:
        super().__init__(model, fitted)
        self.atoms = fitted.samples.mixtures.atoms.reshape(*self.draws.shape[:2], -1)
        self.masses = fitted.samples.mixtures.masses.reshape(self.atoms.shape)

    def mode(self, of: Any = None) -> NoReturn:
        """Refuse to find a mode, since a Dirichlet-process posterior has no density.

        Parameters
        ----------
        of : optional
            As in `mean`.

        Raises
        ------
        TypeError
            Always.
        """
        raise TypeError("A Dirichlet-process posterior has no density, so no mode. Use median(), or the model's fit().")

    def predictive(self, loss: str = "squared") -> MixturePredictive:  # type: ignore[override]
        """Return the distribution of a new observation.

        Parameters
        ----------
        loss : {"squared"}
            The only loss for a mixture: the density is averaged over the posterior.

        Returns
        -------
        MixturePredictive
            It has `pdf`, `cdf`, `ppf` and `rvs`, and a `band` for the density.
        """
        if loss != "squared":
            raise build_unknown_name_error("loss for a mixture", loss, ["squared"])
        return self.fitted.state.distribution

    def plot(self, ax: Any = None, level: float = 0.95, *, simultaneous: bool = False) -> Any:
        """Plot the predictive density and its band over a histogram of the data.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The default is a new figure's.
        level : float
            The posterior probability of the band.
        simultaneous : bool
            Whether the band holds at all values at once.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        check_probability(level, "level")
        ax = get_axes(ax)
        z, color = _plot_density(ax, self.predictive(), self.model.y, "Predictive density")
        label = f"{format_percent(level)} {'simultaneous' if simultaneous else 'pointwise'} band"
        band = self.predictive().band(z, level, simultaneous=simultaneous)
        ax.fill_between(z, *band.T, color=color, alpha=0.3, linewidth=0, label=label, zorder=1.5)
        return label_axes(ax, self.model.name, "Density")

    plot_predictive = plot  # type: ignore[assignment]
