"""Newton's method for the masses of a mixture, after Wang's constrained Newton method (2007)."""

from dataclasses import dataclass

import numpy as np

from rdpd._utils.arrays import Array


@dataclass(frozen=True)
class Criterion:
    """The sum over points of weight × (f^power − 1) / power − measure × f^(1 + power) / (1 + power), to be maximized.

    That is a log likelihood at power 0, an alpha-likelihood with a measure, and an affinity without one.
    """

    weights: Array
    power: float = 0.0
    measure: Array | None = None

    def _compute_terms(self, log_f: Array) -> tuple[Array, Array]:
        """Return weight × f^power and measure × f^(1 + power)."""
        data_terms = self.weights * np.exp(self.power * log_f) if self.power else self.weights
        if self.measure is None:
            return data_terms, np.zeros_like(data_terms)
        return data_terms, self.measure * np.exp((1 + self.power) * log_f)

    def compute_gradient(self, log_f: Array) -> Array:
        """Return the derivatives with respect to `log_f`."""
        return np.subtract(*self._compute_terms(log_f))

    def compute_curvatures(self, log_f: Array) -> Array:
        """Return −f² times the second derivatives with respect to f; above power 1, a positive substitute."""
        data_terms, integral_terms = self._compute_terms(log_f)
        return max(1 - self.power, 0) * data_terms + self.power * integral_terms

    def compute_gain(self, log_f: Array, change: Array) -> float:
        """Return the increase from adding `change` to `log_f`, without the cancellation in a difference of two sums."""
        if not self.power:
            return float(self.weights @ change)
        data_terms, integral_terms = self._compute_terms(log_f)
        loss = 0 if self.measure is None else integral_terms @ np.expm1((1 + self.power) * change) / (1 + self.power)
        return float(data_terms @ np.expm1(self.power * change) / self.power - loss)


def update_masses(criterion: Criterion, log_table: Array, log_f: Array, masses: Array) -> tuple[Array, float]:
    """Return `masses` after one Newton step with a line search, and the increase in `criterion`.

    Each row of `log_table` is the log density of one component, and `log_f` is that of their mixture.
    """
    from scipy import optimize

    ratios = np.exp(np.minimum(log_table - log_f, 300))
    gradient = criterion.compute_gradient(log_f)
    row_scales = np.sqrt(criterion.compute_curvatures(log_f))
    # On the simplex the quadratic model is a homogeneous sum of squares. Then any penalty on the masses' total gives
    # the constrained solution, up to a factor.
    columns = (ratios - 1) * row_scales - np.divide(gradient, row_scales, np.zeros_like(log_f), where=row_scales > 0)
    system = np.vstack([columns.T, np.full(len(masses), np.linalg.norm(row_scales))])
    norms = np.linalg.norm(system, axis=0)
    r_factor = np.linalg.qr(np.column_stack([system / norms, np.eye(1, len(system), len(system) - 1)[0]]), "r")
    solution = optimize.nnls(r_factor[:, :-1], r_factor[:, -1], maxiter=100 * len(masses))[0] / norms
    direction = solution / solution.sum() - masses
    change = np.maximum(direction @ ratios, -1)
    predicted_gain = gradient @ change
    for step in 0.5 ** np.arange(30):
        # The quadratic model allows a point's density to fall by orders of magnitude, which takes many steps to undo.
        if step * change[criterion.weights > 0].min() > -0.9 or step < 1e-3:
            gain = criterion.compute_gain(log_f, np.log1p(step * change))
            if gain >= step * predicted_gain / 4 > 0:
                return masses + step * direction, gain
    return masses, 0.0
