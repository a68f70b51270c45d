"""The result of `fit`."""

import numpy as np

from rdpd._results.result import Result
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.probability import check_probability


class Estimate(Result):
    """The minimum density power divergence estimate, with a sandwich covariance. A model's `fit` returns it.

    Parameters
    ----------
    model : Model
        The model that was fitted.
    fitted : FittedModel
        Its specification, data and fitted state.

    Examples
    --------
    >>> import rdpd
    >>> estimate = rdpd.IID(rdpd.datasets.newcomb()).fit()
    >>> estimate.params.round(1)
    array([27.5,  4.8])
    >>> int(estimate.outliers().sum())
    2
    """

    @property
    def params(self) -> Array:
        """ndarray of shape (parameters,): The estimate."""
        return self.fitted.coordinates.to_user(self.fitted.state.point)

    @property
    def cov(self) -> Array:
        """ndarray of shape (parameters, parameters): The sandwich covariance."""
        with execution_context():
            return self.fitted.covariance_factor @ self.fitted.covariance_factor.T

    @property
    def se(self) -> Array:
        """ndarray of shape (parameters,): The sandwich standard errors."""
        with execution_context():
            return np.hypot.reduce(np.abs(self.fitted.covariance_factor), 1)

    def interval(self, level: float = 0.95) -> Array:
        """Compute Wald intervals with Student's quantile, on the log or logit scale for parameters that are bounded.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        ndarray of shape (parameters, 2)
            The lower and upper limits.
        """
        check_probability(level, "level")
        with execution_context():
            return self.model.postestimation.compute_confidence_intervals(self.fitted, level=level)

    def _compute_columns(self, level: float) -> dict[str, Array]:
        return {"estimate": self.params, "se": self.se, **self._compute_interval_columns(level)}
