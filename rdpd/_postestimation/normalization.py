"""Numerical integration of a pooled predictive density that is not a mixture, and so has no closed-form cdf."""

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._utils.arrays import Array

EDGE_PROBABILITIES = special.ndtr(np.linspace(-7, -0.1, 24))  # of the panel edges, in each tail
NODES = legendre.leggauss(6)[0]
# Maps a polynomial's values at NODES to the Legendre coefficients of its integral from -1.
ANTIDERIVATIVE_MATRIX = legendre.legint(np.linalg.inv(legendre.legvander(NODES, len(NODES) - 1)), lbnd=-1)
MAX_SUPPORT_SIZE = 100_000


def _build_support_size_error(loss: str) -> ValueError:
    return ValueError(
        f"The predictive for loss={loss!r} is limited to {MAX_SUPPORT_SIZE:,} likely counts; its support is larger. "
        'Use loss="squared".'
    )


def _select_edge_probabilities(mixture: PredictiveMixture, loss: str) -> Array:
    """Return the tail probabilities of the cell edges; for a discrete family, only the one that truncates each tail."""
    if not mixture.family.is_discrete:
        return EDGE_PROBABILITIES
    if mixture.family.is_compiled:
        return EDGE_PROBABILITIES[:1]
    # SciPy's other discrete families can have power-law tails, whose cdf it computes by summing the pmf.
    indices = np.arange(mixture.rows)
    thinned = mixture.thin_draws(48)
    medians = thinned.compute_quantile(np.full(len(indices), 0.5), indices, False)
    if thinned.compute_tail_probability(medians + MAX_SUPPORT_SIZE, indices, True).max() > 1e-6:
        raise _build_support_size_error(loss)
    return np.array([1e-6])


class DensityIntegral:
    """Each row's cumulative mass by cell: one count, or else a panel on which the density is a polynomial.

    Neither the median nor the squared mean square root of the draws' densities exceeds twice their mean, so the
    quantiles of the mixture span the mass of the pooled density.
    """

    def __init__(self, mixture: PredictiveMixture, loss: str) -> None:
        self.is_discrete = mixture.family.is_discrete
        probabilities = _select_edge_probabilities(mixture, loss)
        indices = np.arange(mixture.rows).repeat(len(probabilities))
        quantiles = [
            reduced.compute_quantile(np.tile(probabilities, mixture.rows), indices, is_upper).reshape(mixture.rows, -1)
            for reduced in (mixture.thin_draws(48), mixture.reduce_to_median())
            for is_upper in (False, True)
        ]
        self.edges = np.sort(np.hstack(quantiles))
        masses = self._tabulate_counts(mixture, loss) if self.is_discrete else self._integrate_panels(mixture, loss)
        self.total = masses.sum(1)
        if not (self.total > 0).all():
            raise ValueError(
                f"The predictive for loss={loss!r} cannot be normalized, because the draws' densities have negligible "
                'overlap. Predict at X nearer the data, or use loss="squared".'
            )
        self.mass_below = np.pad(masses.cumsum(1), ((0, 0), (1, 0)))
        self.mass_above = np.pad(masses[:, ::-1].cumsum(1)[:, ::-1], ((0, 0), (0, 1)))

    def _tabulate_counts(self, mixture: PredictiveMixture, loss: str) -> Array:
        """Return the pooled mass of each count from the first edge to the last, with shape (rows, counts)."""
        support_sizes = self.edges[:, -1] - self.edges[:, 0] + 1
        if not support_sizes.max() <= MAX_SUPPORT_SIZE:
            raise _build_support_size_error(loss)
        masses = np.zeros((len(support_sizes), int(support_sizes.max())))
        indices, offsets = np.nonzero(np.arange(masses.shape[1]) < support_sizes[:, None])
        masses[indices, offsets] = np.exp(mixture.compute_log_density(self.edges[indices, 0] + offsets, indices, loss))
        return masses

    def _integrate_panels(self, mixture: PredictiveMixture, loss: str) -> Array:
        """Store each panel's antiderivative, and return the pooled masses with shape (rows, panels)."""
        half_widths = np.diff(self.edges)[..., None] / 2
        t = self.edges[:, :-1, None] + half_widths * (1 + NODES)
        log_density = mixture.compute_log_density(t.ravel(), np.arange(len(t)).repeat(t[0].size), loss).reshape(t.shape)
        integrand = np.exp(log_density + mixture.compute_log_jacobian(t) + np.log(half_widths))
        self.antiderivatives = integrand @ ANTIDERIVATIVE_MATRIX.T
        return self.antiderivatives.sum(2)

    def compute_tail_probability(self, t: Array, indices: Array, is_upper: bool) -> Array:
        """Return the normalized density's P(T > t) if `is_upper`, or else P(T <= t), for the rows at `indices`."""
        indices = indices % len(self.edges)
        if self.is_discrete:
            cells = (np.floor(t) - self.edges[indices, 0] + 1).clip(0, self.mass_below.shape[1] - 1).astype(np.intp)
            partial_mass = 0.0
        else:
            cells = (t[:, None] >= self.edges[indices, 1:-1]).sum(1)
            lower, upper = self.edges[indices, [cells, cells + 1]]
            x = np.nan_to_num(2 * (t - lower) / (upper - lower) - 1).clip(-1, 1)
            partial_mass = legendre.legval(x, self.antiderivatives[indices, cells].T, tensor=False)
        mass = (
            self.mass_above[indices, cells] - partial_mass
            if is_upper
            else self.mass_below[indices, cells] + partial_mass
        )
        return (mass / self.total[indices]).clip(0, 1)
