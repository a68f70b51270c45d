"""The model of all location mixtures of one component density."""

from typing import Any

import numpy as np

from rdpd._models.mixture.component import (
    MAX_ATOMS,
    build_atom_limit_error,
    check_extreme_values,
    read_bounds,
    read_component,
)
from rdpd._models.mixture.density import MixtureDensity
from rdpd._models.mixture.model import Mixture
from rdpd._models.mixture.npmle import compress_points, fit_npmle, maximize_criterion
from rdpd._models.mixture.simplex import Criterion
from rdpd._models.mixture.strategy import build_atom_names
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import RootWarning
from rdpd._utils.execution import Executor
from rdpd.misspec import _quadrature as quadrature
from rdpd.misspec._candidates import Member, SearchResult, compute_expected_alpha_likelihood, find_best_indices
from rdpd.misspec._distributions import Distribution, EmpiricalDistribution, check_same_measure


class MixtureSpace:
    """All mixtures of `component` at a fixed `scale`, with atoms within `bounds`."""

    def __init__(self, truth: Distribution, family: Any, fixed: Any, bounds: Any) -> None:
        check_same_measure(truth, False, "a mixture")
        self.component, scale = read_component(family, fixed)
        # The scale is always fixed: with a free scale, mixtures approximate any density arbitrarily well.
        self.scale = scale or 1.0
        self.component_width = self.component.width * self.scale
        self.bounds = read_bounds(bounds)
        self.fixed = {**(fixed or {}), "scale": self.scale}
        self.name = f"{self.component.family.name} mixtures of scale {self.scale:g}"

    def build_model(self, y: Array) -> Mixture:
        """Return the mixture model of the sample `y`."""
        return Mixture(y, self.component.family, self.fixed, bounds=self.bounds)

    def _build_breakpoints(self, locations: Array) -> Array:
        """Return panel edges that resolve any mixture whose atoms are near `locations`."""
        cells = np.unique(np.rint((locations.clip(*self.bounds) - locations[0]) / self.component_width))
        if len(cells) > 2 * MAX_ATOMS:
            raise build_atom_limit_error(self.scale)
        panels_per_cell = 16 if self.component.family.is_nonsmooth else 1
        offsets = np.arange(-8 * panels_per_cell, 8 * panels_per_cell + 1) / panels_per_cell
        edges = locations[0] + self.component_width * np.unique(cells[:, None] + offsets)
        return np.concatenate([edges, [bound for bound in self.bounds if np.isfinite(bound)]])

    def _discretize_objective(self, truth: Distribution, alpha: float) -> tuple[Array, Criterion]:
        """Return quadrature nodes, and the expected alpha-likelihood as a function of a density at those nodes."""
        width = self.component_width
        if isinstance(truth, EmpiricalDistribution):
            check_extreme_values(truth.values.clip(*self.bounds), self.scale, "truth")
            y, weights = compress_points(*truth.build_quadrature_rule(), width / 32)
            breakpoints = self._build_breakpoints(y)
        else:
            lower, upper = truth.compute_quantiles(np.array([1e-7, 1 - 1e-7])).clip(*self.bounds)
            cell_count = int(min((upper - lower) / width, 2 * MAX_ATOMS))
            breakpoints = self._build_breakpoints(np.linspace(lower, upper, cell_count + 2))
            y, weights = truth.build_quadrature_rule([breakpoints])
            y = y[weights > 1e-14]
            weights = weights[weights > 1e-14]
        if not alpha:
            return y, Criterion(weights)
        # The integral of f^(1 + alpha) is over the whole real line, so it has additional nodes.
        edges = quadrature.add_tail_edges(breakpoints, float(np.median(breakpoints)), width, (-np.inf, np.inf))
        nodes, node_weights = quadrature.build_gauss_rule(edges)
        measure = np.pad(node_weights / self.scale, (len(y), 0))
        return np.concatenate([y, nodes]), Criterion(np.pad(weights, (0, len(nodes))), alpha, measure)

    def find_closest_members(self, truth: Distribution, alpha: float, executor: Executor) -> SearchResult:
        """Return the one mixture that minimizes the divergence from `truth`, and a warning if it did not converge."""
        if isinstance(truth, EmpiricalDistribution) and not alpha:
            check_extreme_values(truth.values, self.scale, "truth")
            solution = fit_npmle(truth.values, self.component, self.scale, self.bounds, executor)
        else:
            y, criterion = self._discretize_objective(truth, alpha)
            solution = maximize_criterion(y, criterion, self.component, self.scale, self.bounds, executor)
        density = Distribution(
            MixtureDensity.from_common_scale(self.component, solution.atoms, solution.masses, self.scale), "family"
        )
        members = [
            Member(density, build_atom_names(len(solution.atoms)), np.concatenate([solution.atoms, solution.masses]))
        ]
        # This raises ValueError if the divergence is infinite.
        find_best_indices(members, [compute_expected_alpha_likelihood(truth, density, alpha)], alpha)
        if solution.gap < 1e-2:
            return members, []
        return members, [
            RootWarning(f"The search for the closest mixture stopped with an optimality gap of {solution.gap:.2g}.")
        ]
