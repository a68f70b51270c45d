"""Means, intervals and predictive distributions at the rows that a user's `arguments` describe."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rdpd._families.base import Family
from rdpd._kernels.simd.predictive import MAX_POINTS
from rdpd._postestimation.draw_summary import DrawSummary
from rdpd._postestimation.fitted_model import PREDICTION_DRAW_COUNT, FittedModel
from rdpd._postestimation.predictive import Predictive
from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._postestimation.special_predictives import build_predictive, compute_predictive_intervals
from rdpd._postestimation.totals import match_totals
from rdpd._utils.arrays import Array
from rdpd._utils.execution import Executor
from rdpd._utils.labeling import attach_index

# Limits on draws times rows.
MEAN_CHUNK_ELEMENTS = 1 << 18
INTERVAL_CHUNK_ELEMENTS = 1 << 20
MAX_PREDICTIVE_ELEMENTS = 100_000_000  # 0.8 GB for each linear predictor


def iterate_chunks(rows: Any, chunk_size: int) -> Iterator[Any]:
    """Yield consecutive subsets of `rows`, with a progress bar if that takes long."""
    starts = range(0, len(rows), max(chunk_size, 1))
    chunks = (rows.take(slice(start, start + starts.step)) for start in starts)
    return Executor(1).track_progress(chunks, len(starts), "Predicting")


def compute_means(fitted: FittedModel, psi: Array, rows: Any) -> Array:
    """Return each row's mean response, averaged over the values `psi`."""
    averages = []
    for chunk in iterate_chunks(rows, MEAN_CHUNK_ELEMENTS // len(psi)) if len(rows) else [rows]:
        means = np.asarray(fitted.spec.family.compute_mean(fitted.compute_linear_predictors(psi, chunk), chunk.trials))
        averages.append(np.broadcast_to(means, (len(psi), len(chunk), *means.shape[2:])).mean(0))
    return np.concatenate(averages)


def predict_means(fitted: FittedModel, /, clean: bool = True, **arguments: Any) -> Any:
    """Return the labeled means; unless `clean`, at the level that matches the total of all the fitted rows."""
    rows = fitted.read_rows(arguments)
    means = compute_means(fitted, fitted.prediction_psi, rows)
    if not clean:
        responses = fitted.responses
        fitted_rows = fitted.read_rows({})
        fitted_means = compute_means(fitted, fitted.prediction_psi, fitted_rows)
        trials = None if rows.trials is None else (rows.trials, fitted_rows.trials)
        weights = fitted.state.problem.likelihood.counts[: len(responses)]
        means = match_totals(fitted.spec.family, means, fitted_means, responses, weights, trials)
    return attach_index(means, rows.index, fitted.spec.outcomes)


def get_predictive_family(fitted: FittedModel) -> Family:
    return fitted.state.problem.likelihood.overdispersed or fitted.spec.family


def build_mixture(fitted: FittedModel, psi: Array, masses: Array, rows: Any) -> PredictiveMixture:
    eta = fitted.compute_linear_predictors(psi, rows)
    return PredictiveMixture.from_draws(get_predictive_family(fitted), eta, masses, rows.trials)


def predict_distribution(fitted: FittedModel, loss: str, clean: bool, /, **arguments: Any) -> Predictive:
    rows = fitted.read_rows(arguments)
    psi, masses = (fitted.map_estimate[1][None], np.ones(1)) if loss == "zero-one" else fitted.select_weighted_psi(None)
    if any(fitted.state.problem.likelihood.predictor.varies) and len(psi) * len(rows) > MAX_PREDICTIVE_ELEMENTS:
        raise ValueError(
            f"A predictive is limited to {MAX_PREDICTIVE_ELEMENTS:,} draws times rows; got {len(psi):,} times "
            f"{len(rows):,}. Give fewer rows at a time, or use predict_interval."
        )
    mixture = build_mixture(fitted, fitted.correct_psi(psi) if clean else psi, masses, rows)
    is_scalar = mixture.rows == 1 and all(value is None for value in arguments.values())
    return build_predictive(mixture, loss, () if is_scalar else (len(rows),), fitted.score_map if clean else None)


def predict_intervals(fitted: FittedModel, /, level: float, kind: str, **arguments: Any) -> Any:
    """Return labeled equal-tailed intervals for an observation or, if `kind` is "mean", for its mean."""
    rows = fitted.read_rows(arguments)
    is_mean = kind == "mean"
    psi, masses = fitted.select_weighted_psi(None if is_mean else PREDICTION_DRAW_COUNT)
    psi = psi if is_mean else fitted.correct_psi(psi)
    chunk_limits = []
    for chunk in iterate_chunks(rows, INTERVAL_CHUNK_ELEMENTS // len(psi)):
        mixture = build_mixture(fitted, psi, masses, chunk)
        limits = compute_predictive_intervals(mixture, level, is_mean, None if is_mean else fitted.score_map)
        chunk_limits.append(np.broadcast_to(limits, (len(chunk), *limits.shape[1:])))
    limits = np.concatenate(chunk_limits or [np.empty((0, 2))])
    return attach_index(limits, rows.index if limits.ndim == 2 else None, ["lower", "upper"])


def predict_sds(fitted: FittedModel, X: Any, is_mean: bool) -> Array:
    """Return the sd of each row's mean, or of an observation; that is inf where the family has no variance."""
    psi, masses = fitted.select_weighted_psi(PREDICTION_DRAW_COUNT)
    psi = psi if is_mean else fitted.correct_psi(psi)
    chunk_sds = []
    for chunk in iterate_chunks(fitted.read_rows({"X": X}), INTERVAL_CHUNK_ELEMENTS // len(psi)):
        mixture = build_mixture(fitted, psi, masses, chunk)
        family = mixture.family
        sds = DrawSummary(np.asarray(family.compute_mean(mixture.eta, mixture.trials)), mixture.masses).compute_sd()
        if not is_mean:
            # An equivariant family's sd doesn't depend on its location, so one row's serves for all.
            eta = [mixture.eta[0][:, :1], *mixture.eta[1:]] if family.is_equivariant else mixture.eta
            noise = DrawSummary(family.build_distribution(eta, mixture.trials).std(), mixture.masses)
            sds = np.hypot(sds, np.nan_to_num(noise.compute_root_mean_square(), nan=np.inf, posinf=np.inf))
        chunk_sds.append(np.broadcast_to(sds, len(chunk)))
    return np.concatenate(chunk_sds)


def compute_pointwise_log_densities(fitted: FittedModel) -> Array:
    """Return the log density of each fitted row's response in the user's units, shaped (draws, rows)."""
    family = get_predictive_family(fitted)
    psi = fitted.coordinates.to_psi(fitted.samples.theta)
    t = family.to_working(fitted.responses)
    log_densities = np.empty((len(psi), len(t)))
    for chunk_index, chunk in enumerate(iterate_chunks(fitted.read_rows({}), MAX_POINTS)):
        span = slice(chunk_index * MAX_POINTS, (chunk_index + 1) * MAX_POINTS)
        eta = build_mixture(fitted, psi, np.ones(len(psi)), chunk).eta
        log_densities[:, span] = family.compute_log_densities(t[span], eta, chunk.trials)
    return log_densities
