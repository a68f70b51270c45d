"""Predictive distributions, with the methods of a frozen scipy.stats distribution."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from rdpd._postestimation.normalization import DensityIntegral
from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_numbers

LOSSES = ("squared", "absolute", "hellinger", "zero-one")


class Predictive:
    """The predictive distribution of a new observation, as returned by `Posterior.predictive`.

    It has the methods of a frozen scipy.stats distribution. Their arguments broadcast against `shape`, and an argument
    of NaN gives NaN. Categorical and multivariate responses have no order, so their `cdf`, `sf`, `ppf`, `isf`, `median`
    and `interval` raise TypeError.

    Attributes
    ----------
    loss : {"squared", "absolute", "hellinger", "zero-one"}
        The loss that determines how the densities of the posterior draws are pooled.
    shape : tuple of int
        ``(rows,)``, or ``()`` if one distribution applies to all rows.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> y = np.random.default_rng(0).normal(10, 1, 500)
    >>> predictive = rdpd.IID(y).sample(rng=0).predictive()
    >>> print(np.round(predictive.interval(0.95)))
    [ 8. 12.]
    >>> print(f"{predictive.cdf(10):.1f}")
    0.5
    """

    def __init__(self, mixture: PredictiveMixture, loss: str, shape: tuple[int, ...]) -> None:
        self.loss = loss
        self.shape = shape
        self._mixture = mixture
        self._family = mixture.family
        self._is_mixture = loss == "squared" or len(mixture.masses) == 1  # otherwise the density needs normalization

    @cached_property
    def _integral(self) -> DensityIntegral:
        return DensityIntegral(self._mixture, self.loss)

    def _map_values(self, function: Callable[[Array, Array], Array], values: Any, argument_name: str) -> Any:
        """Broadcast `values` against the rows, and apply `function(values, row indices)` to those that are not NaN."""
        values = read_numbers(values, argument_name)
        if self.shape and values.shape[-1:] not in ((), (1,), self.shape) and self.shape != (1,):
            raise ValueError(
                f"{argument_name} has shape {values.shape}, which doesn't broadcast against the {self.shape[0]} rows. "
                f"Pass one value for each row, or {argument_name}[:, None] to evaluate every row at every value."
            )
        values, indices = np.broadcast_arrays(values, np.arange(self.shape[0]) if self.shape else 0)
        result = np.full(values.shape, np.nan)
        is_valid = ~np.isnan(values)
        if is_valid.any():
            with execution_context():
                result[is_valid] = function(values[is_valid], indices[is_valid])
        return result[()]

    def _compute_log_density(self, y: Array, indices: Array) -> Array:
        result = np.full(len(y), -np.inf)
        is_in_support = np.isfinite(y) & self._family.contains(y, self._mixture.get_trials(indices))
        t = self._family.to_working(y[is_in_support])
        result[is_in_support] = self._mixture.compute_log_density(t, indices[is_in_support], self.loss)
        return result if self._is_mixture else result - np.log(self._integral.total[indices % self._mixture.rows])

    def _compute_tail_probability(self, y: Array, indices: Array, is_upper: bool) -> Array:
        t = self._family.to_working(y)
        # Only the logit and log transforms give NaN, and then y is below 0 or above 1.
        t = np.where(np.isnan(t), np.copysign(np.inf, y), t)
        t[(y <= 0) & self._family.is_logarithmic] = -np.inf
        return (self._mixture if self._is_mixture else self._integral).compute_tail_probability(t, indices, is_upper)

    def _compute_quantile(self, q: Array, indices: Array, is_upper: bool) -> Array:
        result = np.full(len(q), np.nan)
        tail_function = None if self._is_mixture else self._integral.compute_tail_probability
        # Each quantile is computed from its nearer tail, in which small probabilities keep their precision.
        for is_upper_nearer, mask in ((is_upper, (q > 0) & (q <= 0.5)), (not is_upper, (q > 0.5) & (q < 1))):
            if mask.any():
                probabilities = np.minimum(q, 1 - q)[mask]
                t = self._mixture.compute_quantile(probabilities, indices[mask], is_upper_nearer, tail_function)
                result[mask] = self._family.to_natural(t)
        # Probabilities of 0 and 1 give the endpoints of the union of the draws' supports.
        for cdf_value, reduce in ((0, np.min), (1, np.max)):
            mask = q == (1 - cdf_value if is_upper else cdf_value)
            if mask.any():
                result[mask] = reduce(self._mixture.build_distribution(indices[mask]).ppf(cdf_value), 0)
        return result

    def _draw_values(self, uniforms: Array, indices: Array, rng: np.random.Generator) -> Array:
        if self._is_mixture:
            return self._mixture.draw_responses(indices, rng)
        return self._compute_quantile(uniforms, indices, False)

    def logpdf(self, z: Any) -> Any:
        """Return the log density or, for a discrete family, the log probability.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The log density at `z`, with the broadcast shape.
        """
        return self._map_values(self._compute_log_density, z, "z")

    def pdf(self, z: Any) -> Any:
        """Return the density or, for a discrete family, the probability.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The density at `z`, with the broadcast shape.
        """
        return np.exp(self.logpdf(z))

    def logpmf(self, z: Any) -> Any:
        """Return the log probability mass; an alias of `logpdf`.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The log probability of `z`, with the broadcast shape.
        """
        return self.logpdf(z)

    def pmf(self, z: Any) -> Any:
        """Return the probability mass; an alias of `pdf`.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The probability of `z`, with the broadcast shape.
        """
        return self.pdf(z)

    def cdf(self, z: Any) -> Any:
        """Return the cumulative distribution function.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            P(Y <= z), with the broadcast shape.
        """
        return self._map_values(partial(self._compute_tail_probability, is_upper=False), z, "z")

    def sf(self, z: Any) -> Any:
        """Return the survival function, which is more precise than ``1 - cdf(z)`` in the upper tail.

        Parameters
        ----------
        z : array_like
            Values of the response, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            P(Y > z), with the broadcast shape.
        """
        return self._map_values(partial(self._compute_tail_probability, is_upper=True), z, "z")

    def ppf(self, q: Any) -> Any:
        """Return the quantile function, which is the inverse of `cdf`.

        Parameters
        ----------
        q : array_like
            Probabilities between 0 and 1, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The smallest z with ``cdf(z) >= q``, with the broadcast shape.
        """
        return self._map_values(partial(self._compute_quantile, is_upper=False), q, "q")

    def isf(self, q: Any) -> Any:
        """Return the inverse of the survival function `sf`.

        Parameters
        ----------
        q : array_like
            Probabilities between 0 and 1, broadcast against `shape`.

        Returns
        -------
        float or ndarray
            The smallest z with ``sf(z) <= q``, with the broadcast shape.
        """
        return self._map_values(partial(self._compute_quantile, is_upper=True), q, "q")

    def median(self) -> Any:
        """Return the median.

        Returns
        -------
        float or ndarray of shape `shape`
            The value of ``ppf(0.5)``.
        """
        return self.ppf(0.5)

    def interval(self, confidence: float = 0.95) -> tuple[Any, Any]:
        """Return the equal-tailed prediction interval.

        Parameters
        ----------
        confidence : float, default 0.95
            The probability of the interval, between 0 and 1.

        Returns
        -------
        lower, upper : float or ndarray of shape `shape`
            The limits of the interval.
        """
        if not 0 <= confidence <= 1:
            raise ValueError(f"confidence must be between 0 and 1, such as 0.95; got {confidence!r}.")
        return self.ppf((1 - confidence) / 2), self.isf((1 - confidence) / 2)

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Draw independent random values, each under its own draw of the parameters.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape of the result, which must end with `shape`. The default is `shape`.
        random_state : int or numpy.random.Generator, optional
            The seed or the generator.

        Returns
        -------
        scalar or ndarray of shape `size`
            The values, which are integers for a discrete family.
        """
        rng = np.random.default_rng(random_state)
        uniforms = rng.random(self.shape if size is None else size)
        values = self._map_values(partial(self._draw_values, rng=rng), uniforms, "size")
        return values.astype(np.int64) if self._family.is_discrete else values

    def __repr__(self) -> str:
        return f"Predictive({self._family.name}, loss={self.loss!r}, shape={self.shape})"
