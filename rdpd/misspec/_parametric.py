"""Models that are parametric families, with some parameters fixed and others bounded."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._core.data import check_trials, read_fixed
from rdpd._families.base import TRANSFORMS
from rdpd._families.registry import find_family
from rdpd._models.mixture.component import read_bounds
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import build_unknown_name_error, format_items
from rdpd.misspec._candidates import Member
from rdpd.misspec._distributions import Distribution, check_same_measure

SEARCH_LIMIT = 30.0  # in standardized coordinates, on every parameter but a location
NORMAL_IQR = 1.349  # the interquartile range of the standard normal distribution


def _estimate_sd(values: Array) -> float:
    return np.subtract(*np.quantile(values, [0.75, 0.25])) / NORMAL_IQR


class ParametricSpace:
    """The members of a family, indexed by points in standardized coordinates.

    A point holds the linear predictors of the free parameters, minus `origin` and divided by `scales`, which come from
    the center and spread of the truth. `bounds` is on the parameters' natural scale. `search_bounds`, with a row
    (lower, upper) per free parameter, is in standardized coordinates; `is_unbounded` marks its entries that are
    default limits, where `bounds` sets no finite one.
    """

    def __init__(self, truth: Distribution, family: Any, fixed: Any, bounds: Any) -> None:
        self.family = find_family(family)
        if self.family.name in ("multivariate_normal", "categorical"):
            raise ValueError(f"family must be a distribution of one number; got {self.family.name}.")
        self.fixed = fixed
        self.trials = None
        if self.family.has_trials:
            if not (isinstance(fixed, Mapping) and "n" in fixed):
                raise ValueError('The binom family needs the number of trials, as fixed={"n": ...}.')
            self.trials = np.array([fixed["n"]], np.float64)
            fixed = {name: value for name, value in fixed.items() if name != "n"}
            check_trials(self.family, self.trials, [0])
            self.family = self.family.for_trials(self.trials)
        self.name = self.family.name
        check_same_measure(truth, self.family.is_discrete, f"the {self.name} family")
        self.fixed_eta = read_fixed(self.family, fixed, self.family.parameters)
        self.free_parameters = [
            parameter for parameter in self.family.parameters if parameter.predictor_index not in self.fixed_eta
        ]
        if not self.free_parameters:
            raise ValueError("fixed sets every parameter, so none is free. Pass the distribution in candidates=.")
        self.names = [parameter.name for parameter in self.free_parameters]
        self.bounds = self.read_box(bounds, "bounds")

        initial_eta = self._propose_initial_eta(truth)
        free_indices = np.array([parameter.predictor_index for parameter in self.free_parameters])
        is_location = (free_indices == 0) & self.family.is_equivariant
        self.origin = initial_eta[0, free_indices]
        location_scale: float = np.exp(initial_eta[0, 1]) if self.family.is_equivariant else 1.0
        self.scales = np.where(is_location, location_scale, 1.0)

        box = self.standardize_box(self.bounds)
        default_box = self._standardize_intervals([parameter.bounds for parameter in self.free_parameters])
        default_box[~is_location] = default_box[~is_location].clip(-SEARCH_LIMIT, SEARCH_LIMIT)
        self.is_unbounded = ~np.isfinite(box)
        self.search_bounds = np.sort(np.where(self.is_unbounded, default_box, box), 1)
        self.initial_points = ((initial_eta[:, free_indices] - self.origin) / self.scales).clip(*self.search_bounds.T)

    def read_box(self, bounds: Any, argument_name: str) -> dict[str, tuple[float, float]]:
        """Return (lower, upper) for each free parameter: the intersection of `bounds` with the parameter's domain."""
        if bounds is None:
            bounds = {}
        elif not isinstance(bounds, Mapping):
            if len(self.names) > 1:
                raise TypeError(f"{argument_name} must be a dict from names in {self.names} to pairs; got {bounds!r}.")
            bounds = {self.names[0]: bounds}
        for name in bounds:
            if name not in self.names:
                raise build_unknown_name_error(f"parameter in {argument_name}", name, self.names)
        box = {}
        for name, parameter in zip(self.names, self.free_parameters):
            pair = read_bounds(bounds.get(name), f"{argument_name} for {name!r}")
            domain = TRANSFORMS[parameter.transform][2]
            box[name] = (max(pair[0], domain[0]), min(pair[1], domain[1]))
            if not box[name][0] < box[name][1]:
                raise ValueError(f"{argument_name}: {name} lies between {domain[0]} and {domain[1]}; got {pair}.")
        return box

    def _standardize_intervals(self, eta_intervals: Any) -> Array:
        return (np.sort(eta_intervals, 1) - self.origin[:, None]) / self.scales[:, None]

    def standardize_box(self, box: Mapping[str, tuple[float, float]]) -> Array:
        """Return `box` in standardized coordinates, with a row (lower, upper) per free parameter."""
        eta = np.sort([parameter.to_linear_predictor(box[parameter.name]) for parameter in self.free_parameters], 1)
        # The linear predictor of a reciprocal has the lower limit 0, which corresponds to no member.
        is_reciprocal = np.array([parameter.transform.name == "RECIPROCAL" for parameter in self.free_parameters])
        eta[is_reciprocal & (eta[:, 0] == 0), 0] = -np.inf
        return self._standardize_intervals(eta)

    def _propose_initial_eta(self, truth: Distribution) -> Array:
        """Return initial linear predictors, one set per row, starting with those for the whole of `truth`.

        The later rows fit its halves and sevenths, one of which a robust divergence may prefer.
        """
        y = truth.compute_quantiles(np.arange(0.5, 200) / 200)
        y = y[self.family.contains(y, self.trials)]
        if not len(y):
            raise ValueError(f"For the {self.name} family a value must be {self.family.support}; truth's are not.")
        t = self.family.linearize(self.family.to_working(y), self.trials)
        t = np.linspace(-3, 3, 7) if t is None else np.sort(t)
        overall_sd = _estimate_sd(t) or t.std() or 1.0
        proposals = []
        for subset in [t, *np.array_split(t, min(len(t), 2)), *np.array_split(t, min(len(t), 7))]:
            sd = overall_sd if subset is t else max(_estimate_sd(subset), overall_sd / 100)
            proposals += self.family.propose_initial_values(float(np.median(subset)), sd, self.fixed_eta)[:3]
        if self.family.has_parameter_dependent_support:
            proposals.append([float(self.family.to_working(np.array(truth.support[0]))) - 1e-9, np.log(overall_sd)])
        return np.array(proposals)[:, : len(self.family.parameters)]

    def compute_eta(self, point: Array) -> list[Any]:
        """Return every linear predictor of the family, fixed or free, at `point`, which may have leading axes."""
        eta = self.fixed_eta | {
            parameter.predictor_index: self.origin[index] + self.scales[index] * point[..., index]
            for index, parameter in enumerate(self.free_parameters)
        }
        return [eta[predictor_index] for predictor_index in range(len(eta))]

    def compute_params(self, point: Array) -> Array:
        """Return the free parameters at `point` on their natural scale, clipped to `bounds`."""
        eta = self.compute_eta(point)
        return np.stack(
            [
                parameter.from_linear_predictor(eta[parameter.predictor_index]).clip(*self.bounds[parameter.name])
                for parameter in self.free_parameters
            ],
            -1,
        )

    def standardize_params(self, params: Array) -> Array:
        """Return the point at which the free parameters equal `params`."""
        eta = np.array([parameter.to_linear_predictor(value) for parameter, value in zip(self.free_parameters, params)])
        return (eta - self.origin) / self.scales

    def build_member(self, point: Array) -> Member:
        """Return the member at `point`."""
        trials = None if self.trials is None else int(self.trials[0])
        frozen = self.family.build_distribution([float(eta) for eta in self.compute_eta(point)], trials)  # type: ignore[arg-type]
        return Member(Distribution(frozen, "family"), self.names, self.compute_params(point))

    def read_member(self, candidate: Any) -> Member:
        """Return the member with parameters `candidate`: a number, a sequence in the order of `names`, or a dict."""
        values = [candidate.get(name) for name in self.names] if isinstance(candidate, Mapping) else np.ravel(candidate)
        if len(values) != len(self.names):
            raise ValueError(
                f"With a family, each of candidates must give {format_items(self.names)}; got {candidate!r}."
            )
        for parameter, value in zip(self.free_parameters, values):
            parameter.check_value(value, "candidates")
        params = np.array(values, np.float64)
        return self.build_member(self.standardize_params(params))._replace(params=params)

    def compute_log_density(self, y: Array, point: Array) -> Array:
        """Return the log density at `y` of the member at `point`, which is -inf outside its support."""
        trials = None if self.trials is None else self.trials.repeat(len(y))
        eta = self.compute_eta(point)
        is_in_support = self.family.contains(y, trials)
        t = self.family.to_working(np.where(is_in_support, y, y[is_in_support.argmax()]))
        if self.family.has_parameter_dependent_support:
            is_in_support = is_in_support & (self.family.to_working(y) >= eta[0])
        return np.where(is_in_support, self.family.evaluate(0, t, eta, trials).compute_log_density()[: len(y)], -np.inf)

    def compute_power_integral(self, alpha: float, point: Array) -> float:
        """Return the integral of the density at `point` to the power 1 + `alpha`."""
        if not alpha:
            return 1.0
        return float(self.family.compute_integral(alpha, np.c_[self.compute_eta(point)], self.trials)[0])
