"""Conversion of the user's `prior` argument to a density of psi."""

import contextlib
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from rdpd._families.base import TRANSFORMS
from rdpd._families.coordinates import Coordinates
from rdpd._families.scipy_adapter import get_frozen_arguments, get_scipy_name, to_frozen
from rdpd._kernels.densities import Callback, Polynomial, Sum
from rdpd._kernels.interfaces import Density
from rdpd._kernels.marginals import Marginals, Shape, Transform
from rdpd._priors.discrete import Atoms, Countable, is_discrete, read_discrete_prior
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error

# Maps a scipy.stats name to the kernel's shape and its two constants, each a number or the name of a SciPy argument.
COMPILED_SHAPES: dict[str, tuple[Shape, Any, Any]] = {
    "uniform": (Shape.FLAT, 0, 0),
    "norm": (Shape.NORMAL, 0, 0),
    "halfnorm": (Shape.NORMAL, 0, 0),
    "truncnorm": (Shape.NORMAL, 0, 0),
    "t": (Shape.STUDENT, "df", 0),
    "cauchy": (Shape.STUDENT, 1, 0),
    "halfcauchy": (Shape.STUDENT, 1, 0),
    "laplace": (Shape.LAPLACE, 0, 0),
    "lognorm": (Shape.LOGNORMAL, "s", 0),
    "gamma": (Shape.GAMMA, "a", 1),
    "expon": (Shape.GAMMA, 1, 1),
    "loguniform": (Shape.GAMMA, 0, 0),
    "invgamma": (Shape.INVERSE_GAMMA, "a", 0),
    "beta": (Shape.BETA, "a", "b"),
}
PRIOR_NAMES = ("flat", "jeffreys")
MAX_COMPONENT_COMBINATIONS = 256  # of separated mixtures; each needs its own search for a mode
# A sampler that finds one component of a mixture can miss another if their spreads, or the distance between their
# centers and the smaller spread, differ by more than this factor.
MAX_OVERLAP_RATIO = 4.0


@dataclass(frozen=True)
class Marginal:
    """The prior of one parameter; flat in psi by default. `lower`, `upper`, `center` and `spread` are in psi."""

    # One row of the `Marginals` kernel's table: transform, shape, loc, scale and the shape's two constants.
    kernel_arguments: tuple[float, ...] = (Transform.IDENTITY, Shape.FLAT, 0, 1, 0, 0)
    constant: float = 0.0  # added to the kernel's log density to normalize it
    lower: float = -math.inf
    upper: float = math.inf
    center: float = 0.0
    spread: float = math.inf
    is_proper: bool = False
    distribution: Any = None  # the user's frozen scipy.stats distribution, if there is one
    uses_callback: bool = False  # part of the log density is evaluated in Python
    components: tuple["Marginal", ...] = ()  # of a separated mixture; each `constant` includes the log weight

    @classmethod
    def normal(cls, center: float, sd: float, lower: float, upper: float) -> "Marginal":
        """Return a normal prior on psi, truncated to lie between `lower` and `upper`."""
        mass = special.ndtr((upper - center) / sd) - special.ndtr((lower - center) / sd)
        kernel_arguments = (Transform.IDENTITY, Shape.NORMAL, center, sd, 0, 0)
        return cls(kernel_arguments, -math.log(sd * mass * math.sqrt(math.tau)), lower, upper, center, sd, True)

    def draw_psi(self, draw_count: int, rng: np.random.Generator) -> Array:
        """Return `draw_count` draws of this parameter's element of psi."""
        transform = Transform(self.kernel_arguments[0])
        if self.distribution is not None:
            # Draws outside the parameter's domain become NaN, and get weight 0.
            return TRANSFORMS[transform][1](self.distribution.rvs(draw_count, random_state=rng))
        if self.spread == math.inf:  # a discrete parameter, which is enumerated
            return np.full(draw_count, self.center)
        if transform == Transform.IDENTITY:
            lower, upper = special.ndtr((np.array([self.lower, self.upper]) - self.center) / self.spread)
            return self.center + self.spread * special.ndtri(rng.uniform(lower, upper, draw_count))
        return special.logit(rng.beta(self.kernel_arguments[4], self.kernel_arguments[5], draw_count))


class ParameterBatch(Mapping[str, Array]):
    """Parameter values with shape (points, parameters), whose columns are accessed by name or by index."""

    def __init__(self, names: Sequence[str], values: Array) -> None:
        self.names = list(names)
        self.columns = values.T

    def __getitem__(self, key: Any) -> Array:
        if isinstance(key, str) and key not in self.names:
            raise build_unknown_name_error("parameter in the prior", key, self.names)
        return self.columns[self.names.index(key) if isinstance(key, str) else key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def call_with_parameters(function: Callable[..., Any], names: Sequence[str], values: Array) -> Any:
    """Call `function` with columns of `values` if its required arguments are in `names`, or else a `ParameterBatch`."""
    batch = ParameterBatch(names, values)
    required_names = [name for name, p in inspect.signature(function).parameters.items() if p.default is p.empty]
    if required_names and set(required_names) <= set(names):
        return function(**{name: batch[name] for name in required_names})
    return function(batch)


@dataclass(frozen=True)
class Prior:
    """The prior of all parameters: independent marginals and discrete priors, or else one joint log density."""

    coordinates: Coordinates
    marginals: Mapping[int, Marginal]  # by parameter index
    joint_log_density: Callable[..., Any] | None = None
    discrete: Sequence[Atoms | Countable] = ()  # for parameters that have no marginal

    @property
    def specified_indices(self) -> list[int]:
        """The sorted indices of the parameters that have a specified prior."""
        if self.joint_log_density:
            return list(range(len(self.coordinates.names)))
        return sorted([*self.marginals, *(j for atoms in self.discrete for j in atoms.indices)])

    @property
    def can_sample(self) -> bool:
        """Whether every element of psi has an independent, proper marginal."""
        proper_count = sum(marginal.is_proper for marginal in self.marginals.values())
        return proper_count == len(self.coordinates.names) and not self.coordinates.joint_transform

    def get_marginal_field(self, field: str) -> Array:
        """Return the attribute `field` of every parameter's marginal, or its default if there is no marginal."""
        return np.array([getattr(self.marginals.get(j, Marginal), field) for j in range(len(self.coordinates.names))])

    def split_mixtures(self) -> list["Prior"]:
        """Return a prior for each combination of the separated mixtures' components; none if there is no mixture."""
        components = {j: marginal.components for j, marginal in self.marginals.items() if marginal.components}
        if (combination_count := math.prod(map(len, components.values()))) > MAX_COMPONENT_COMBINATIONS:
            raise ValueError(
                f"The mixtures in prior have {combination_count:,} combinations of components, each of which can be a "
                f"mode of the posterior; the limit is {MAX_COMPONENT_COMBINATIONS}. Use a mixture for fewer "
                "parameters, or a heavy-tailed prior such as t."
            )
        return [
            replace(self, marginals={**self.marginals, **dict(zip(components, combination))})
            for combination in (itertools.product(*components.values()) if components else ())
        ]

    def sample(self, draw_count: int, rng: np.random.Generator) -> Array:
        """Return draws of psi with shape (draw_count, parameters); `can_sample` must be true."""
        return np.column_stack([self.marginals[j].draw_psi(draw_count, rng) for j in self.specified_indices])

    def build_density(self) -> Density:
        """Return the log density of psi without the bounds, which a target applies."""
        dimension = len(self.coordinates.names)
        table = self.get_marginal_field("kernel_arguments")
        if self.joint_log_density:
            table[:, 0] = Transform.IDENTITY if self.coordinates.joint_transform else self.coordinates.transforms
        constant = Polynomial(
            self.get_marginal_field("constant").sum(), np.zeros(dimension), np.zeros((dimension, dimension))
        )
        if self.joint_log_density or self.get_marginal_field("uses_callback").any():
            return Sum(Marginals(table), constant, Callback(self._compute_callback_terms, dimension))
        return Sum(Marginals(table), constant)

    def _compute_callback_terms(self, psi: Array) -> Array:
        """Return the terms of the log density that have no compiled kernel, for each row of `psi`."""
        values = self.coordinates.from_psi(psi)
        total = np.zeros(len(psi))
        if self.joint_log_density:
            indices = self.specified_indices
            result = np.asarray(call_with_parameters(self.joint_log_density, self.coordinates.names, values), float)
            if result.shape not in ((), total.shape):
                raise ValueError(
                    f"prior must return one log density for each of {len(psi)} points; got shape {result.shape}."
                )
            total += result
        else:
            indices = [j for j, marginal in self.marginals.items() if marginal.uses_callback]
            distributions = {j: self.marginals[j].distribution for j in indices}
            total += sum(each.logpdf(values[:, j]) for j, each in distributions.items() if each is not None)
        if self.coordinates.joint_transform:
            total += np.linalg.slogdet(self.coordinates.compute_jacobian(psi)[:, indices][:, :, indices])[1]
        return total


def read_prior(prior: Any, coordinates: Coordinates) -> Prior:
    """Validate and convert the user's `prior` argument for the parameters of `coordinates`."""
    names = list(coordinates.names)
    if prior is None or (callable(prior) and not hasattr(prior, "ppf") and not hasattr(prior, "logpdf")):
        return Prior(coordinates, {}, prior)
    if not isinstance(prior, Mapping) or (prior and all(isinstance(key, numbers.Real) for key in prior)):
        if not isinstance(prior, str) and len(names) > 1:
            raise TypeError(
                f"prior must be a dict from names in {names} to distributions, or a function; got {prior!r}."
            )
        prior = dict.fromkeys(names, prior)
    items = list(prior.items())
    frozen_by_id = {id(value): to_frozen(value, f"The prior for {key!r}") for key, value in items}
    prior = {key: frozen_by_id[id(value)] for key, value in items}  # keys that share an object still do
    valid_keys = [*names, "coef"] if coordinates.coefficient_indices else names
    prior_by_index = dict.fromkeys(coordinates.coefficient_indices, prior["coef"]) if "coef" in prior else {}
    discrete = []
    for key, value in prior.items():
        if isinstance(key, tuple):
            discrete.append(read_discrete_prior(value, _get_joint_indices(key, prior, names), coordinates))
            prior_by_index = {j: other for j, other in prior_by_index.items() if names[j] not in key}
        elif key in names:
            prior_by_index[names.index(key)] = value
        elif key not in valid_keys:
            raise build_unknown_name_error("parameter in the prior", key, valid_keys)
    # SciPy's methods are slow, and many coefficients often have the same distribution object.
    cache: dict[tuple[int, Transform], Marginal] = {}
    marginals = {}
    for j, value in prior_by_index.items():
        if isinstance(value, str):
            marginals[j] = _read_named_prior(value, coordinates, j)
        elif is_discrete(value):
            discrete.append(read_discrete_prior(value, [j], coordinates))
        else:
            cache_key = (id(value), coordinates.transforms[j])
            cache[cache_key] = marginals[j] = cache.get(cache_key) or _read_scipy_prior(value, coordinates, j)
    return Prior(coordinates, marginals, None, discrete)


def _get_joint_indices(key: tuple[str, ...], prior: Mapping[Any, Any], names: list[str]) -> list[int]:
    """Return the indices in `names` of the parameters in `key`, which is the key of a joint discrete prior."""
    specified_names = [name for other in prior for name in (other if isinstance(other, tuple) else [other])]
    for name in key:
        if name not in names:
            raise build_unknown_name_error("parameter in the prior", name, names)
        if specified_names.count(name) > 1:
            raise ValueError(f"prior names {name!r} more than once. Specify one prior for each parameter.")
    return [names.index(name) for name in key]


def _read_named_prior(prior_name: str, coordinates: Coordinates, index: int) -> Marginal:
    """Return the marginal that `prior_name`, one of `PRIOR_NAMES`, specifies for the parameter at `index`."""
    if prior_name not in PRIOR_NAMES:
        raise build_unknown_name_error("prior", prior_name, PRIOR_NAMES)
    # The density of the parameter x is proportional to x^(a - 1), times (1 - x)^(b - 1) if x is a probability.
    jeffreys_powers = coordinates.jeffreys[index] if coordinates.jeffreys else None
    powers = jeffreys_powers if prior_name == "jeffreys" else (1.0, 1.0)
    if powers is None:
        raise ValueError(f"rdpd has no Jeffreys prior for {coordinates.names[index]!r}. Specify a distribution.")
    if coordinates.joint_transform:
        return Marginal(uses_callback=True)
    transform = coordinates.transforms[index]
    if transform != Transform.EXPIT:
        return Marginal((transform, Shape.FLAT if powers == (1, 1) else Shape.GAMMA, 0, 1, powers[0], 0))
    beta = Marginal((transform, Shape.BETA, 0, 1, *powers))
    return (
        replace(beta, constant=-float(special.betaln(*powers)), spread=2, is_proper=True) if min(powers) > 0 else beta
    )


def _find_shape_arguments(dist: Any, arguments: Mapping[str, Any]) -> tuple[float, ...] | None:
    """Return the kernel's shape, loc, scale and constants for `dist` with `arguments`, or None if it has no kernel."""
    loc = arguments["loc"]
    scale = arguments["scale"]
    # A truncation changes only the bounds and the normalizing constant, which are not the kernel's.
    if untruncated := getattr(dist, "untruncated", None):
        dist, arguments = untruncated
        loc = loc + scale * arguments.get("loc", 0)
        scale = scale * arguments.get("scale", 1)
    if (name := get_scipy_name(dist)) not in COMPILED_SHAPES:
        return None
    shape, *constants = COMPILED_SHAPES[name]
    values = [arguments[constant] if isinstance(constant, str) else constant for constant in constants]
    return (shape, loc, scale, *values) if np.isfinite(values).all() else None


def _read_separated_components(distribution: Any, coordinates: Coordinates, index: int) -> tuple[Marginal, ...]:
    """Return the marginals of the components of `distribution` if it is a mixture whose components overlap little."""
    mixture: Any = getattr(distribution.dist, "source", None)
    if not hasattr(mixture, "components"):
        return ()
    components = []
    for variable, weight in zip(mixture.components, mixture.weights):
        with contextlib.suppress(ValueError):  # the component has no mass in the parameter's domain
            component = _read_scipy_prior(to_frozen(variable, "prior"), coordinates, index)
            components.append(replace(component, constant=component.constant + math.log(weight)))
    spreads = [component.spread for component in components]
    extent = max(*spreads, np.ptp([component.center for component in components]))
    return tuple(components) if extent > MAX_OVERLAP_RATIO * min(spreads) else ()


def _read_scipy_prior(distribution: Any, coordinates: Coordinates, index: int) -> Marginal:
    """Return the marginal of a frozen SciPy `distribution`, truncated to the domain of the parameter at `index`."""
    name = coordinates.names[index]
    if not (hasattr(distribution, "dist") and hasattr(distribution.dist, "logpdf")):
        raise TypeError(
            f"The prior for {name!r} must be a frozen scipy.stats distribution, such as norm(0, 1) or Normal(); "
            f"got {distribution!r}."
        )
    support = np.array(distribution.support(), np.float64)
    arguments = get_frozen_arguments(distribution)
    if support.shape != (2,) or np.isnan(support).any():
        raise ValueError(f"The prior for {name!r} must have valid, scalar arguments; got {arguments}.")
    if coordinates.joint_transform:
        return Marginal(is_proper=True, distribution=distribution, uses_callback=True)
    _, to_psi, domain = TRANSFORMS[coordinates.transforms[index]]
    bounds = support.clip(*domain)
    lower_cdf, upper_cdf = (0, 1) if (bounds == support).all() else distribution.cdf(bounds)
    if not upper_cdf > lower_cdf:
        raise ValueError(f"The prior for {name!r} has no mass in the parameter's domain {domain}.")
    quartiles = distribution.ppf(lower_cdf + (upper_cdf - lower_cdf) * np.array([0.25, 0.5, 0.75]))
    first_quartile, median, third_quartile = to_psi(quartiles)
    shape_arguments = _find_shape_arguments(distribution.dist, arguments)
    marginal = Marginal(
        (coordinates.transforms[index], *(shape_arguments or (Shape.FLAT, 0, 1, 0, 0))),
        constant=-math.log(upper_cdf - lower_cdf),
        lower=min(to_psi(bounds)),
        upper=max(to_psi(bounds)),
        center=median,
        spread=abs(third_quartile - first_quartile) / 1.349,  # the interquartile range of a standard normal
        is_proper=True,
        distribution=distribution,
        components=_read_separated_components(distribution, coordinates, index),
    )
    if shape_arguments is None:
        return replace(marginal, uses_callback=True)
    # The kernel omits the normalizing constant, which is recovered from SciPy's log density at the median.
    unnormalized = Marginals([(Transform.IDENTITY, *shape_arguments)]).compute_values([quartiles[1:2]])[0]
    return replace(marginal, constant=marginal.constant + distribution.logpdf(quartiles[1]) - unnormalized)
