"""Pointwise and simultaneous limits for a fitted curve, and the summary of its smooth terms."""

from typing import Any

import numpy as np
from scipy import special

from rdpd._models.smooth.additive import get_spline_terms
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.prediction import iterate_chunks
from rdpd._utils.arrays import Array
from rdpd._utils.labeling import attach_index

BAND_DRAW_COUNT = 4000
CHUNK_ROW_COUNT = 128


def _draw_wald_psi(fitted: FittedModel) -> Array:
    """Return a fixed, antithetic sample of psi from the t distribution on which an estimate's intervals rest."""
    problem = fitted.state.problem
    coefficient_count = problem.smoothness.count_effective_coefficients(len(fitted.names))
    df = max(fitted.state.sandwich.unit_count - coefficient_count, 1) if problem.groups is None else 1e9
    z = np.random.default_rng(0).standard_normal((BAND_DRAW_COUNT // 2, len(fitted.names)))
    z *= np.sqrt(df / special.chdtri(df, (np.arange(len(z)) + 0.5) / len(z)))[:, None]
    return fitted.prediction_psi + np.vstack([z, -z]) @ fitted.psi_covariance_factor.T


def compute_band(fitted: FittedModel, /, level: float, simultaneous: bool = False, **arguments: Any) -> Any:
    """Return labeled limits for the first linear predictor at the rows that `arguments` describe."""
    rows = fitted.read_rows(arguments)
    psi = fitted.select_psi(BAND_DRAW_COUNT) if fitted.samples else _draw_wald_psi(fitted)
    rank = int(len(psi) * (1 - level) / 2)
    summaries = [np.empty((0, 2))]  # each row's limits or, if simultaneous, its mean and sd
    max_distances = np.zeros(len(psi))  # of each draw from the mean, in sds
    for chunk in iterate_chunks(rows, CHUNK_ROW_COUNT):
        curves = np.ascontiguousarray(fitted.compute_linear_predictors(psi, chunk)[0].T)
        if not simultaneous:
            summaries.append(np.sort(curves, 1)[:, [rank, -1 - rank]])
            continue
        means = curves.mean(1)
        distances = abs(curves - means[:, None])
        units = distances.mean(1) + 1e-300  # so that the squares can't overflow
        distances /= units[:, None]
        sds = np.sqrt(np.einsum("ij,ij->i", distances, distances) / len(psi)) + 1e-300
        max_distances = np.maximum(max_distances, (distances / sds[:, None]).max(0))
        summaries.append(np.column_stack([means, units * sds]))
    limits = np.concatenate(summaries)
    if simultaneous:
        limits = limits[:, :1] + limits[:, 1:] * np.quantile(max_distances, level) * [-1, 1]
    return attach_index(limits, rows.index, ["lower", "upper"])


def describe_smooth_terms(fitted: FittedModel) -> list[str]:
    """Return a line with each smooth term's effective degrees of freedom; none if there are no such terms."""
    pairs = zip(get_spline_terms(fitted.spec.predictor), fitted.state.problem.smoothness.effective_df)
    text = ", ".join(f"{term.column_name} {1 + df:.1f}" for term, df in pairs)
    return [f"Effective degrees of freedom: {text}"] if text else []
