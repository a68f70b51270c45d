"""The power integral and the alpha-likelihood of a frozen scipy.stats distribution."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rdpd._families.multivariate import MultivariateNormal
from rdpd._families.numerical import compute_standard_integral, get_shape_names
from rdpd._families.registry import find_compiled_family
from rdpd._families.scipy_adapter import get_frozen_arguments, to_frozen
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_alpha, read_numbers


class FrozenDistribution:
    """A frozen univariate scipy.stats distribution, evaluated by a kernel if it has one, and otherwise by SciPy."""

    def __init__(self, distribution: Any) -> None:
        distribution = to_frozen(distribution, "distribution")
        if not hasattr(distribution, "dist"):
            raise TypeError(
                f"distribution must be a frozen scipy.stats distribution, such as norm(0, 1) or Normal(); got "
                f"{distribution!r}."
            )
        self.distribution = distribution
        self.arguments = get_frozen_arguments(distribution)
        if np.isnan(distribution.support()).any():
            raise ValueError(f"The {distribution.dist.name} distribution's arguments are invalid: {self.arguments}.")
        self.family = find_compiled_family(distribution.dist)
        if self.family:
            self.eta, self.trials = self.family.from_arguments(self.arguments)
            if not all(np.isfinite(values).all() for values in self.eta):  # on a domain's boundary, such as p = 0
                self.family = None
        # `loc` and `scale` are applied here unless they are parameters of the family.
        parameter_names = [parameter.name for parameter in self.family.parameters] if self.family else []
        self.loc = 0.0 if "loc" in parameter_names else np.asarray(self.arguments["loc"], np.float64)
        self.scale = 1.0 if "scale" in parameter_names else np.asarray(self.arguments["scale"], np.float64)

    def _flatten_arguments(self, y: Array | float) -> tuple[tuple[int, ...], Array, list[Array], Array | None]:
        """Return the broadcast shape of `y`, eta and trials, and each of them flattened from that shape."""
        y, trials, *eta = np.broadcast_arrays(y, 0.0 if self.trials is None else self.trials, *self.eta)
        return y.shape, y.ravel(), [values.ravel() for values in eta], None if self.trials is None else trials.ravel()

    def compute_integral(self, alpha: float) -> Array:
        """Return the integral of f^(1 + alpha), with the broadcast shape of the distribution's arguments."""
        if self.family:
            shape, _, eta, trials = self._flatten_arguments(0.0)
            values = self.family.compute_integral(alpha, eta, trials).reshape(shape)
        else:
            dist = self.distribution.dist
            # The unused first argument is for distributions without shapes, since np.vectorize needs one.
            integrate = np.vectorize(
                lambda _, *shapes: compute_standard_integral(dist, shapes, alpha, nodes_per_unit=1024) if alpha else 1.0
            )
            values = integrate(0, *(self.arguments[name] for name in get_shape_names(dist)))
        return values * self.scale**-alpha + np.zeros_like(self.loc)

    def compute_log_density(self, y: Array) -> Array:
        """Return the log density or log mass at `y`."""
        scipy_log_density = getattr(self.distribution, "logpdf", None) or self.distribution.logpmf
        if not self.family or not y.size:
            return scipy_log_density(y)
        shape, standardized, eta, trials = self._flatten_arguments((y - self.loc) / self.scale)
        t = self.family.to_working(standardized)
        evaluation = self.family.evaluate(0, t, eta, trials)
        values = evaluation.compute_log_density()[: len(t)].reshape(shape) - np.log(self.scale)
        # Kernels saturate in the extreme tails, and are undefined outside the support.
        is_valid = (self.family.contains(standardized, trials) & np.isfinite(t)).reshape(shape) & (values > -1e80)
        if is_valid.all():
            return values
        return np.where(is_valid, values, np.where(np.isinf(y), -np.inf, scipy_log_density(y)))


class _FrozenMultivariateNormal:
    """The methods of `FrozenDistribution` for a frozen scipy.stats.multivariate_normal."""

    def __init__(self, distribution: Any) -> None:
        self.family = MultivariateNormal(size=distribution.dim)
        self.eta = self.family.pack(distribution.mean, distribution.cov)

    def compute_integral(self, alpha: float) -> Array:
        return self.family.evaluate(alpha, np.zeros((1, self.family.size)), self.eta).compute_integral()[0]

    def compute_log_density(self, y: Array) -> Array:
        if y.shape[-1:] != (self.family.size,):
            raise ValueError(f"y must have {self.family.size} values along its last axis; got shape {y.shape}.")
        t = y.reshape(-1, self.family.size)
        return self.family.evaluate(0, t, self.eta).compute_log_density()[: len(t)].reshape(y.shape[:-1])


def _read_distribution(distribution: Any) -> FrozenDistribution | _FrozenMultivariateNormal:
    is_multivariate = type(distribution).__name__ == "multivariate_normal_frozen"
    return _FrozenMultivariateNormal(distribution) if is_multivariate else FrozenDistribution(distribution)


def power_integral(distribution: Any, alpha: float = 0.5) -> Any:
    """Return the integral of f^(1 + alpha), where f is the density of `distribution`.

    For a discrete distribution, f is the probability mass function and the integral is a sum.

    Parameters
    ----------
    distribution : frozen scipy.stats distribution or random variable
        Any univariate distribution, whose arguments may be arrays, or a multivariate normal.
    alpha : float, default=0.5
        The power parameter of the density power divergence, from 0 to 10.

    Returns
    -------
    float or ndarray
        The integral, with the broadcast shape of a univariate distribution's arguments. It is inf where the integral
        diverges.

    See Also
    --------
    alpha_loglik : The alpha-likelihood, of which this integral is a term.

    References
    ----------
    .. [1] A. Basu, I. R. Harris, N. L. Hjort and M. C. Jones (1998), "Robust and efficient estimation by minimising a
       density power divergence", Biometrika 85, 549-559.

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> print(rdpd.power_integral(stats.norm(scale=[1, 2]), alpha=1).round(4))
    [0.2821 0.141 ]
    >>> print(rdpd.power_integral(stats.gamma(0.25), alpha=1))
    inf
    """
    with execution_context():
        return _read_distribution(distribution).compute_integral(read_alpha(alpha))[()]


def alpha_loglik(y: ArrayLike, distribution: Any, alpha: float = 0.5) -> Any:
    """Return each observation's term of the alpha-likelihood.

    The term is ``expm1(alpha * log f(y)) / alpha - power_integral(distribution, alpha) / (1 + alpha)``, or its limit
    ``log f(y) - 1`` at ``alpha = 0``. For ``alpha > 0`` it is bounded below, which limits the influence of an outlier.

    Parameters
    ----------
    y : array_like
        The observations, without missing values. For a multivariate normal, the last axis indexes the variables.
    distribution : frozen scipy.stats distribution or random variable
        Any univariate distribution, whose arguments broadcast with `y`, or a multivariate normal.
    alpha : float, default=0.5
        The power parameter of the density power divergence, from 0 to 10.

    Returns
    -------
    float or ndarray
        The terms, with the broadcast shape of `y` and the distribution's arguments, or with shape ``y.shape[:-1]`` for
        a multivariate normal.

    Raises
    ------
    ValueError
        If `y` has missing values, or if the integral of f^(1 + alpha) diverges.

    See Also
    --------
    power_integral : The integral of f^(1 + alpha).

    References
    ----------
    .. [1] A. Ghosh and A. Basu, "A General Robust Bayes Pseudo-Posterior".

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> print(rdpd.alpha_loglik([0, 2, 100], stats.norm(), alpha=0.5).round(3))
    [-1.081 -1.879 -2.344]
    >>> print(rdpd.alpha_loglik([0, 2, 100], stats.norm(), alpha=0).round(1).tolist())
    [-1.9, -3.9, -5001.9]
    """
    alpha = read_alpha(alpha)
    values = read_numbers(y, "y")
    if np.isnan(values).any():
        raise ValueError("y has missing values. Fill them in or drop them.")
    with execution_context():
        frozen = _read_distribution(distribution)
        integral = frozen.compute_integral(alpha)
        if np.isinf(integral).any():
            raise ValueError(f"The integral of f^(1 + alpha) diverges at alpha={alpha:g}. Use a smaller alpha.")
        log_density = frozen.compute_log_density(values)
        return ((np.expm1(alpha * log_density) / alpha if alpha else log_density) - integral / (1 + alpha))[()]
