"""The preprocessing that turns rows into a linear model's likelihood, with the same meaning of theta for any rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rdpd._core.data import RowData
from rdpd._core.layout import Layout
from rdpd._core.likelihood import Likelihood
from rdpd._design.covariate_outliers import EXTREME_COVARIATE_THRESHOLD
from rdpd._estimation.initialization import MAX_STANDARDIZED_VALUE
from rdpd._estimation.labels import LabelRule
from rdpd._families.categorical import ClassFamily
from rdpd._utils.arrays import Array


def compute_row_log_units(slopes: Array, columns: Array) -> Array:
    """Return each row's log scale less the typical one; -inf for an extreme covariate, whose influence is unbounded."""
    return np.where(np.abs(columns).max(0) < EXTREME_COVARIATE_THRESHOLD, (slopes @ columns).clip(-20, 20), -np.inf)


class LikelihoodFactory(NamedTuple):
    layout: Layout
    excludes_covariate_outliers: bool
    log_unit: float = 0.0
    label_rule: LabelRule | None = None
    scale_slopes: Array | None = None  # whitened; they give each row its own unit

    def build_likelihood(self, alpha: float, data: RowData, t: Array) -> Likelihood:
        """Return the likelihood of the rows that the layout's designs hold; `t` is their working response."""
        layout = self.layout
        offset = 0.0 if data.rows.offset is None else data.rows.offset
        if layout.family.is_equivariant:
            origin: Array = np.asarray(layout.origin)
            fitted = layout.fixed[0] if 0 in layout.fixed else layout.designs["X"].compute_matvec(origin)
            residuals = (t if data.rows.offset is None else t - offset) - fitted
            t = (residuals / layout.unit).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
            offset = -layout.fixed.get(0, 0.0)
        elif layout.family.is_logarithmic:
            t = t - self.log_unit
            offset = offset - self.log_unit
        is_inlier = None
        if self.excludes_covariate_outliers:
            # A label can contradict the fit at any distance, so only an extreme row is excluded for X alone.
            is_inlier = layout.designs["X"].get_covariate_inlier_mask(data.y, isinstance(layout.family, ClassFamily))
        log_units = None
        if self.scale_slopes is not None:
            log_units = compute_row_log_units(self.scale_slopes, layout.designs["scale_X"].columns[1:, : len(t)])
        likelihood = Likelihood(
            layout.family,
            alpha,
            layout.build_kernel_predictor(offset),
            t,
            data.rows.trials,
            data.frequencies,
            prescreening_weights=None if is_inlier is None else is_inlier.astype(np.float64),
            factory=self,
            log_units=log_units,
            has_sampling_weights=data.has_sampling_weights,
        )
        return self.label_rule.apply(likelihood, data.rows.matrices["X"]) if self.label_rule else likelihood

    def build_for_rows(self, alpha: float, data: RowData) -> Likelihood:
        """Return the likelihood of other rows, for a model whose terms are all linear in the arguments' columns."""
        designs = {
            argument: design.transform_rows(data.rows.matrices.get(argument), data.row_count)
            for argument, design in self.layout.designs.items()
        }
        designs["X"].check_range(alpha)
        factory = self._replace(layout=replace(self.layout, designs=designs))
        return factory.build_likelihood(alpha, data, self.layout.family.to_working(data.y))
