"""A family for any scipy.stats distribution without a kernel, using its log density and numerical integration."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rdpd._families.base import Family, LinearPredictors, Parameter
from rdpd._families.bounded import LOG_SCALE
from rdpd._families.location_scale import LOC, SCALE
from rdpd._families.numerical import build_standard_nodes, compute_standard_integral, get_shape_names
from rdpd._families.scipy_adapter import freeze_distribution
from rdpd._kernels.callback_family import CallbackFamily
from rdpd._kernels.marginals import Transform
from rdpd._utils.arrays import Array, select_stratified_indices

CANDIDATE_SHAPE_VALUES = (1.5, 0.5, 4.0, 0.1, 12.0, -0.1, -2.0)
_get_cached_integral = functools.lru_cache(maxsize=256)(compute_standard_integral)


@dataclass(frozen=True)
class GenericFamily(Family):
    """A family whose kernel calls the scipy.stats distribution `dist`.

    The first linear predictors are the location and log scale on the real line, the log scale alone on the positive
    half-line, and neither on any other support. The shapes follow them. On the positive half-line t is log y.
    """

    dist: Any = None
    leading_parameters: tuple[Parameter, ...] = ()  # those whose linear predictors precede the shapes'
    shape_parameters: tuple[Parameter, ...] = ()
    candidate_shapes: tuple[tuple[float, ...], ...] = ((),)  # valid values of the shapes, for initial points
    of_y: bool = True  # whether the divergence is that of y rather than t

    support = "inside the support"
    is_compiled = False
    is_heavy_tailed = True

    def __post_init__(self) -> None:
        has_location = LOC in self.leading_parameters
        link_name = "identity" if has_location else "log"
        self.__dict__.update(
            name=self.dist.name,
            parameters=(*self.shape_parameters, *self.leading_parameters),
            links={link_name: None} if self.leading_parameters else {},
            is_equivariant=has_location,
            dispersion_indices=(1,) if has_location else (),
            is_logarithmic=LOG_SCALE in self.leading_parameters,
            is_discrete=not hasattr(self.dist, "logpdf"),
        )

    def build_kernel(self, alpha: float, **options: Any) -> Any:
        # The integral doesn't depend on a first linear predictor that only shifts t.
        ignored_count = int(self.is_equivariant or not self.of_y)
        integrate = functools.partial(self._integrate_power, alpha)
        return CallbackFamily(alpha, len(self.parameters), ignored_count, self._compute_log_density, integrate)

    def _compute_log_density(self, t: Array, eta: LinearPredictors) -> Array:
        function = self.dist.logpmf if self.is_discrete else self.dist.logpdf
        values = function(self.to_natural(t), **self.to_arguments(eta, None)) + (0 if self.of_y else t)
        return values.clip(-1e200, 1e3)

    def compute_log_densities(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        """Return the log densities from a single call to SciPy, where the kernel would make one for each draw."""
        return np.ascontiguousarray(np.nan_to_num(self._compute_log_density(t, eta), nan=-1e200))

    def _integrate_power(self, alpha: float, eta: LinearPredictors) -> Array:
        def integrate_standard(*shapes: float) -> float:
            return _get_cached_integral(self.dist, shapes, alpha, not self.of_y)

        shapes = [shape.from_linear_predictor(eta[shape.predictor_index]) for shape in self.shape_parameters]
        values = np.vectorize(integrate_standard, [float])(*shapes) if shapes else integrate_standard()
        if self.leading_parameters and self.of_y:
            return values * np.exp(-alpha * eta[self.leading_parameters[-1].predictor_index])
        return np.asarray(values)

    def apply_safeguards(self, alpha: float, initial_eta: Sequence[float], fixed: Mapping[int, float]) -> Self:
        return replace(self, of_y=not self.is_logarithmic)

    def contains(self, y: Array, trials: Array | None) -> Array:
        if self.leading_parameters:
            return (y > 0) | self.is_equivariant
        lower, upper = np.transpose([self.dist.support(*shapes) for shapes in self.candidate_shapes])
        max_value = upper[0] if (upper == upper[0]).all() else np.inf
        return (y >= lower.min()) & (y <= max_value) & ((y == np.rint(y)) | (not self.is_discrete))

    def to_working(self, y: Array) -> Array:
        return np.log(y) if self.is_logarithmic else y

    def to_natural(self, t: Array) -> Array:
        return np.exp(t) if self.is_logarithmic else t

    def propose_initial_values(self, center: float, spread: float, fixed: Mapping[int, float]) -> list[list[float]]:
        candidates = (
            tuple(
                shape.from_linear_predictor(fixed[shape.predictor_index]) if shape.predictor_index in fixed else value
                for shape, value in zip(self.shape_parameters, values)
            )
            for values in self.candidate_shapes
        )
        initial_points = []
        for values in dict.fromkeys(candidates):
            eta = [shape.to_linear_predictor(value) for shape, value in zip(self.shape_parameters, values)]
            if self.leading_parameters:
                lower, median, upper = _compute_quartiles(self.dist, values)
                scale = math.exp(fixed[1]) if self.is_equivariant and 1 in fixed else 1.349 * spread / (upper - lower)
                eta[:0] = [center - median * scale, np.log(scale)] if self.is_equivariant else [center - np.log(median)]
            initial_points.append(eta)
        return [point for point in initial_points if np.isfinite(point).all()] or initial_points

    def build_distribution(self, eta: LinearPredictors, trials: Array | None = None) -> Any:
        return freeze_distribution(self.dist, self.to_arguments(eta, trials))

    def compute_tail_probability(self, t: Array, eta: LinearPredictors, trials: Array | None) -> Array:
        if not self.is_discrete or any(np.size(values) > 1 for values in eta):
            return super().compute_tail_probability(t, eta, trials)
        # SciPy's generic cdf sums the pmf separately for each value. One cumulative sum over the nodes covers them all.
        nodes, log_density, _ = self._build_working_nodes(eta)
        cumulative = np.append(0, np.exp(log_density).cumsum())
        lower_tail = cumulative[nodes.searchsorted(t, "right")]
        upper_tail = (1 - cumulative[nodes.searchsorted(t)]).clip(0)
        # Above the last node, the tail is extrapolated as a power law.
        decay = np.exp(self._compute_log_density(t, eta) - log_density[-1]) * t / max(nodes[-1], 1)
        extrapolated_tail: Array = np.where(t > nodes[-1], upper_tail * decay, upper_tail)
        smaller_tail: Array = np.minimum(lower_tail, extrapolated_tail)
        return np.minimum(2 * smaller_tail, 1)

    def _build_working_nodes(self, eta: LinearPredictors) -> tuple[Array, Array, Array]:
        """Return nodes in t at location 0 and scale 1, their log density and their log weights."""
        shapes = [
            shape.from_linear_predictor(np.ravel(eta[shape.predictor_index])[0]) for shape in self.shape_parameters
        ]
        nodes, log_density, log_weights = build_standard_nodes(self.dist, shapes)
        t = self.to_working(nodes)
        return (t, log_density, log_weights) if self.of_y else (t, log_density + t, log_weights - t)

    def _apply_location_and_scale(self, t: Array, eta: LinearPredictors) -> Array:
        if self.is_equivariant:
            return eta[0] + t * np.exp(eta[1])
        return eta[0] + t if self.is_logarithmic else t

    def build_nodes(self, eta: Array, trials: Array | None) -> tuple[Array, Array]:
        t, _, log_weights = self._build_working_nodes(eta)
        return self._apply_location_and_scale(t[None], eta[:, :, None]), log_weights

    def compute_mode(self, eta: LinearPredictors, trials: Array | None) -> Array:
        t, log_density, log_weights = self._build_working_nodes(eta)
        order = np.argsort(t)
        median_index = order[np.searchsorted(np.exp(log_density + log_weights)[order].cumsum(), 0.5)]
        is_unbounded = not self.is_discrete and log_density.max() > log_density[median_index] + 10
        return self._apply_location_and_scale(t[median_index if is_unbounded else log_density.argmax()], eta)

    def compute_log_peak(self, node_log_density: Array, eta: Array, trials: Array | None) -> Array:
        mode = np.broadcast_to(self.compute_mode(eta, None), eta.shape[1:])
        return self.evaluate(0, mode, eta).compute_log_density()[: eta.shape[1]]


@functools.lru_cache(maxsize=256)
def _compute_quartiles(dist: Any, shapes: tuple[float, ...]) -> Array:
    """Return the three quartiles of `dist` at location 0 and scale 1, or NaN for invalid `shapes`."""
    if np.isnan(dist.support(*shapes)[0]):
        return np.full(3, np.nan)
    nodes, log_density, log_weights = build_standard_nodes(dist, shapes)
    order = np.argsort(nodes)
    mass = np.exp(log_density + log_weights)[order]
    return np.interp([0.25, 0.5, 0.75], mass.cumsum() - mass / 2, nodes[order])


def _infer_shape_parameter(name: str, predictor_index: int, valid_values: Array) -> Parameter:
    """Return a parameter whose transform has the narrowest range that contains `valid_values`."""
    transform = Transform.EXP if valid_values.max() > 1 else Transform.EXPIT
    return Parameter(
        name,
        predictor_index,
        Transform.IDENTITY if valid_values.min() < 0 else transform,
        is_integer=bool((valid_values == np.rint(valid_values)).all()),
    )


def build_generic_family(dist: Any) -> GenericFamily:
    """Return the family for `dist`. SciPy doesn't expose the domains of shapes, so candidate values are tested."""
    names = get_shape_names(dist)
    candidates = np.array(list(itertools.product(CANDIDATE_SHAPE_VALUES, repeat=len(names))))
    supports = np.array([np.broadcast_to(endpoint, len(candidates)) for endpoint in dist.support(*candidates.T)])
    is_valid = ~np.isnan(supports[0])
    if not is_valid.any():
        raise ValueError(f"rdpd found no valid shapes to initialize the {dist.name} family. Choose another family.")
    candidates = candidates[is_valid]
    lower, upper = supports[:, is_valid]
    if (names and np.isfinite(upper - lower).all()) or not hasattr(dist, "logpdf"):
        leading_parameters: tuple[Parameter, ...] = ()
    else:
        leading_parameters = (LOG_SCALE,) if (lower == 0).all() and np.isinf(upper).any() else (LOC, SCALE)
    if LOC in leading_parameters and all(
        any(np.isfinite(endpoint) and dist.pdf(endpoint, *shapes) > 1e-6 for endpoint in endpoints)
        for shapes, *endpoints in zip(candidates, lower, upper)
    ):
        raise ValueError(
            f"The {dist.name} density jumps at an edge of its support that depends on its parameters, so its estimate "
            "has no standard error. Choose a family whose density tends to 0 there."
        )
    return GenericFamily(
        dist=dist,
        leading_parameters=leading_parameters,
        shape_parameters=tuple(
            _infer_shape_parameter(name, len(leading_parameters) + j, candidates[:, j]) for j, name in enumerate(names)
        ),
        candidate_shapes=tuple(map(tuple, candidates[select_stratified_indices(len(candidates), 30)].tolist())),
    )
