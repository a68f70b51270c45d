"""The base class of all families, and the description of their parameters."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy import special

from rdpd._families.scipy_adapter import freeze_distribution
from rdpd._kernels.marginals import Transform
from rdpd._kernels.simd.linear import LinearPredictor
from rdpd._kernels.simd.links import Link, apply_link
from rdpd._kernels.simd.objective import Objective
from rdpd._kernels.simd.predictive import compute_log_densities
from rdpd._utils.arrays import Array, pad_columns, pad_weights
from rdpd._utils.exceptions import build_unknown_name_error, format_items

# One number or array for each linear predictor: the family's parameters on unconstrained scales.
LinearPredictors = Sequence[Any] | Array

# Maps each transform to (function, inverse function, open range of the function).
TRANSFORMS: dict[Transform, tuple[Any, Any, tuple[float, float]]] = {
    Transform.IDENTITY: (np.positive, np.positive, (-np.inf, np.inf)),
    Transform.EXP: (np.exp, np.log, (0, np.inf)),
    Transform.EXPIT: (special.expit, special.logit, (0, 1)),
    Transform.RECIPROCAL: (np.reciprocal, np.reciprocal, (0, np.inf)),
}


@dataclass(frozen=True)
class Parameter:
    """A user-facing parameter, equal to transform(sign * eta[predictor_index])."""

    name: str
    predictor_index: int
    transform: Transform = Transform.IDENTITY
    sign: float = 1.0
    bounds: tuple[float, float] = (-np.inf, np.inf)  # on the linear predictor, during optimization
    jeffreys: tuple[float, float] | None = None  # (a, b) if its Jeffreys prior is x^(a-1) (1-x)^(b-1)
    is_integer: bool = False  # an integer parameter can't be estimated, so it must be fixed

    def from_linear_predictor(self, eta: Any) -> Any:
        return TRANSFORMS[self.transform][0](self.sign * eta)

    def to_linear_predictor(self, value: Any) -> Any:
        return TRANSFORMS[self.transform][1](np.asarray(value, np.float64)) / self.sign

    def check_value(self, value: Any, argument: str) -> None:
        """Raise ValueError, naming `argument`, unless `value` is numeric and inside the parameter's open range."""
        low, high = TRANSFORMS[self.transform][2]
        array = np.asarray(value)
        if array.dtype.kind not in "iuf" or not np.all((low < array) & (array < high)):
            raise ValueError(f"{argument}: {self.name} must be a number between {low} and {high}; got {value!r}.")


class Moments(NamedTuple):
    """Expectations under the family. The first axis of each array indexes the columns of eta."""

    sensitivity: Array  # the negative expected Hessian of q with respect to eta
    variability: Array  # the covariance of the gradient of q with respect to eta
    power: Array  # the expectation of f^alpha
    log_peak: Array  # approximately the maximum log density


@dataclass(frozen=True)
class Family:
    """A parametric family of distributions for the response.

    Kernels read the working response t, which is y itself, its log or its logit. `eta` holds the linear predictors, and
    `trials` is None unless `has_trials` is true. A subclass overrides the class attributes whose defaults don't apply,
    and may implement any of them as a property.
    """

    is_regression: bool = False  # whether eta[0] depends on covariates
    link: Link | None = None  # maps the regression's predictor to eta[0]; None for the family's default link

    name = ""  # as in scipy.stats
    aliases = cast(Sequence[str], ())
    kernel_class = cast(Any, None)
    parameters = cast(Sequence[Parameter], ())  # in SciPy's order
    links = cast(Mapping[str, Link | None], {})  # empty if the family doesn't support regression
    support = "a finite number"  # for error messages
    dispersion_indices = cast(Sequence[int], ())  # predictors that act like log sd(t), and so need a lower bound
    is_equivariant = False  # eta[0] and eta[1] are the location and log scale of t, and the divergence is that of t
    is_logarithmic = False  # t is log y, and a change of y's units shifts eta[0]
    is_discrete = False
    has_trials = False
    is_heavy_tailed = False  # even maximum likelihood needs a robust initial point
    is_nonsmooth = False  # the log density has a nondifferentiable point, and the kernel takes `smoothing_width`
    has_parameter_dependent_support = False  # eta[0] is the lower endpoint of the support of t
    is_circular = False  # eta[0] is an angle
    has_separate_tails = False  # its tail probabilities are not those of its density, which is a quasi-likelihood
    is_compiled = True
    mean_is_location = False  # the mean is eta[0]
    has_variance_function = False  # it defines `get_variance_coefficients`, and maximum likelihood matches its mean
    min_count = 0  # the lower endpoint of a count's support
    unbounded_cause = "Only rows that the fit rejects depend on them"  # explains estimates that diverge

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        """Return the compiled kernel. Only nonsmooth families read `options`."""
        return self.kernel_class(alpha)

    def for_regression(self, link: str | None) -> Self:
        """Return the family's regression form with the named `link`, or with its default link for None."""
        if not self.links:
            raise ValueError(f"The {self.name} family is for IID data; it has no regression. Choose another family.")
        if link is not None and link not in self.links:
            raise build_unknown_name_error(f"link for the {self.name} family", link, self.links)
        return replace(self, is_regression=True, link=self.links[link] if link else None)

    def apply_link(self, eta: LinearPredictors) -> list[Any]:
        """Return `eta` with its first element mapped to the default link's scale, which the other methods take."""
        return [eta[0] if self.link is None else apply_link(self.link, eta[0])[0], *eta[1:]]

    def for_trials(self, trials: Array) -> Self:
        """Return a form of the family whose kernel supports these numbers of `trials`."""
        return self

    def apply_safeguards(self, alpha: float, initial_eta: Sequence[float], fixed: Mapping[int, float]) -> Self:
        """Return the form of the family for a robust fit. `fixed` maps predictor indices to their fixed values."""
        return self

    def build_joint_transform(self, fixed: Mapping[int, float]) -> Callable[[Array], Array] | None:
        """Return `Coordinates.joint_transform` for the free parameters of an IID model."""
        return None

    def contains(self, y: Array, trials: Array | None) -> Array:
        """Return whether each value of `y` is in the support."""
        return np.isfinite(y)

    def check_support(self, y: Array, trials: Array | None, label: str, row_names: Sequence[Any]) -> None:
        """Raise ValueError, naming the argument `label`, if a value of `y` is outside the support."""
        indices = np.flatnonzero(~self.contains(y, trials))
        if len(indices):
            raise ValueError(
                f"For the {self.name} family each value of {label} must be {self.support}; got "
                f"{format_items(y[indices], 4)} in rows {format_items([row_names[i] for i in indices[:4].tolist()])}. "
                "Correct them, or choose another family."
            )

    def to_working(self, y: Array) -> Array:
        """Return the working response t for `y`."""
        return y

    def to_natural(self, t: Array) -> Array:
        """Return y for the working response `t`."""
        return t

    def build_kernel_columns(self, t: Array, trials: Array | None) -> Sequence[Array]:
        """Return the per-row columns that the kernel reads."""
        return (t,)

    def linearize(self, t: Array, trials: Array | None) -> Array | None:
        """Return a per-row approximation of eta[0] for the initial robust regression, or None if there is none."""
        return t

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        """Return candidate initial values of eta, given a robust `center` and sd of the linearized response."""
        return [[center, math.log(spread)]] if self.dispersion_indices else [[center]]

    def from_arguments(self, arguments: Mapping[str, Any]) -> tuple[LinearPredictors, Array | None]:
        """Return eta and trials for the SciPy distribution's keyword `arguments`."""
        ordered = sorted(self.parameters, key=lambda parameter: parameter.predictor_index)
        return [parameter.to_linear_predictor(arguments[parameter.name]) for parameter in ordered], None

    def to_arguments(self, eta: LinearPredictors, trials: Array | None) -> dict[str, Any]:
        """Return the SciPy distribution's keyword arguments for `eta` and `trials`."""
        return {
            parameter.name: parameter.from_linear_predictor(eta[parameter.predictor_index])
            for parameter in self.parameters
        }

    def build_distribution(self, eta: LinearPredictors, trials: Array | None = None) -> Any:
        """Return the frozen scipy.stats distribution of y."""
        from scipy import stats

        return freeze_distribution(getattr(stats, self.name), self.to_arguments(eta, trials))

    def compute_integral(self, alpha: float, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the integral of f^(1 + alpha) to full precision. Each element of `eta` is a vector."""
        return self.evaluate(alpha, np.ones(len(eta[0])), eta, trials).compute_integral()[: len(eta[0])]

    def compute_mean(self, eta: LinearPredictors, trials: Array | None = None) -> Array:
        """Return the mean of y."""
        return eta[0] if self.mean_is_location else self.build_distribution(eta, trials).mean()

    def get_variance_coefficients(self, eta: LinearPredictors, trials: Array | None) -> tuple[Any, Any]:
        """Return (a, b) such that the variance is a * mean + b * mean^2."""
        raise NotImplementedError

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the t at which the density is highest, or the median where the density is unbounded."""
        raise NotImplementedError

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the two-sided tail probability of each `t`: twice the smaller one-sided probability, at most 1."""
        distribution = self.build_distribution(eta, trials)
        y = self.to_natural(t)
        lower_tail: Array = distribution.cdf(y)
        upper_tail: Array = distribution.sf(y - 1 if self.is_discrete else y)
        smaller_tail: Array = np.minimum(lower_tail, upper_tail)
        return np.minimum(2 * smaller_tail, 1)

    def compute_normal_scores(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the absolute standard normal value that has the same two-sided tail probability as each `t`."""
        return -special.ndtri(self.compute_tail_probability(t, eta, trials) / 2)

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array | float]:
        """Return quadrature nodes in t and their log weights, with a row for each column of `eta`."""
        raise NotImplementedError

    def evaluate(self, alpha: float, t: Array, eta: LinearPredictors, trials: Array | None = None) -> Any:
        """Return the kernel's per-row evaluation at `eta`. Its arrays are padded beyond ``len(t)``."""
        weights = pad_weights(1.0, len(t))
        predictor = LinearPredictor(0, [((), None, _build_offset(values)) for values in eta])
        responses = pad_columns(*self.build_kernel_columns(t, trials))
        return Objective(self.build_kernel(alpha), predictor, len(t), responses, weights, weights).evaluate_rows(())

    def compute_log_densities(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return log densities of shape (draw_count, len(t)), for at most one kernel block of values `t`.

        Each element of `eta` has shape (draw_count, 1) or (draw_count, len(t)).
        """
        return compute_log_densities(
            self.build_kernel(0.0), pad_columns(*self.build_kernel_columns(t, trials)), len(t), eta
        )

    def evaluate_nodes(self, eta: Array, trials: Array | None, t: Array) -> Any:
        """Return `evaluate` at alpha = 0 for nodes `t`, which have a row for each column of `eta`."""
        node_trials = None if trials is None else trials.repeat(t.shape[1])
        return self.evaluate(0, t.reshape(-1, *t.shape[2:]), eta.repeat(t.shape[1], 1), node_trials)

    def compute_moments(self, alpha: float, eta: Array, trials: Array | None) -> Moments:
        """Return the moments at each column of `eta`, by quadrature."""
        t, log_weights = self.build_nodes(eta, trials)
        evaluation = self.evaluate_nodes(eta, trials, t)
        node_count = t.shape[0] * t.shape[1]
        log_density = evaluation.compute_log_density()[:node_count].reshape(t.shape[:2])
        scores = evaluation.compute_scores()[:, :node_count].reshape(-1, *t.shape[:2]).transpose(1, 0, 2)
        power = np.exp(alpha * log_density)
        mass = np.exp(log_density + log_weights)
        mass *= power / mass.sum(1, keepdims=True)
        weighted_scores = scores * mass[:, None]
        bias = weighted_scores.sum(2)
        return Moments(
            sensitivity=weighted_scores @ scores.mT,
            variability=(weighted_scores * power[:, None]) @ scores.mT - bias[:, :, None] * bias[:, None],
            power=mass.sum(1),
            log_peak=self.compute_log_peak(log_density, eta, trials),
        )

    def compute_predictor_moments(self, alpha: float, eta: Array, trials: Array | None) -> Moments:
        """Return `compute_moments` with respect to the linear predictors before `link` is applied."""
        if self.link is None:
            return self.compute_moments(alpha, eta, trials)
        log_odds, derivative = apply_link(self.link, eta[0])
        factor = build_chain_rule_factor(np.where(np.abs(log_odds) < 40, derivative, 0), len(eta))
        moments = self.compute_moments(alpha, np.array([log_odds.clip(-40, 40), *eta[1:]]), trials)
        return moments._replace(sensitivity=moments.sensitivity * factor, variability=moments.variability * factor)

    def compute_log_peak(self, node_log_density: Array, eta: Array, trials: Array | None) -> Array:
        """Return the reference log density with which outlier screening compares each row's."""
        return node_log_density.max(1)


def _build_offset(values: Any) -> Array | float:
    """Return one linear predictor's `values` as a padded column, or as a scalar if they are all equal."""
    return pad_columns(values)[0] if np.ndim(values) and (values != values[0]).any() else float(np.ravel(values)[0])


def build_chain_rule_factor(derivative: Array, linear_predictor_count: int) -> Array:
    """Return the elementwise factor of information matrices when eta[0] is reparameterized with this `derivative`."""
    derivatives = np.ones((len(derivative), linear_predictor_count, 1))
    derivatives[:, 0, 0] = derivative
    return derivatives * derivatives.mT


def build_sinh_nodes(center: Array, width: Array) -> tuple[Array, Array]:
    """Return nodes and log weights for `Family.build_nodes`, dense near `center` and extending to 300 * `width`."""
    steps = np.arange(-63.5, 64) / 10
    return center[:, None] + width[:, None] * np.sinh(steps), np.log(np.cosh(steps)) + np.log(width)[:, None]
