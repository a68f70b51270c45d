"""Replicated data sets: random responses for the fitted rows, with one parameter draw for all the rows."""

import numpy as np

from rdpd._families.categorical import Categorical
from rdpd._families.circular import VonMises
from rdpd._families.multivariate import MultivariateNormal
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._postestimation.prediction import MEAN_CHUNK_ELEMENTS, build_mixture, iterate_chunks
from rdpd._postestimation.predictive_mixture import PredictiveMixture
from rdpd._utils.arrays import Array


def draw_replicates(fitted: FittedModel, row_indices: Array, rng: np.random.Generator) -> Array:
    """Return a response for each draw and each of the sorted `row_indices`, shaped (draws, indices[, variables]).

    A repeated index gets independent values. A value of a series is drawn given the observed past.
    """
    psi = fitted.coordinates.to_psi(fitted.samples.theta)
    responses = fitted.responses
    replicates = np.empty((len(psi), len(row_indices), *responses.shape[1:]))
    chunk_size = max(MEAN_CHUNK_ELEMENTS // len(psi), 1)
    for chunk_index, chunk in enumerate(iterate_chunks(fitted.read_rows({}), chunk_size)):
        mixture = build_mixture(fitted, psi, np.ones(len(psi)), chunk)
        first_row = chunk_index * chunk_size
        first, last = row_indices.searchsorted([first_row, first_row + chunk_size])
        for start in range(first, last, chunk_size):
            span = slice(start, min(start + chunk_size, last))
            replicates[:, span] = _draw_components(mixture, row_indices[span] - first_row, rng)
    if isinstance(fitted.spec.family, VonMises):
        # SciPy returns angles within pi of 0, but the responses may use another period, such as 0 to 2 pi.
        lower = (responses.min() + responses.max()) / 2 - np.pi
        replicates -= lower
        replicates %= 2 * np.pi
        replicates += lower
    return replicates


def _draw_components(mixture: PredictiveMixture, indices: Array, rng: np.random.Generator) -> Array:
    """Return one random response from every component of `mixture`, for each row at `indices`."""
    family = mixture.family
    eta = mixture.get_eta(indices)
    shape = (len(mixture.masses), len(indices))
    if isinstance(family, Categorical):
        cdf = family.compute_probabilities(eta).cumsum(-1)[..., :-1]
        return (rng.random((*shape, 1)) > cdf).sum(-1)
    if isinstance(family, MultivariateNormal):
        mean, whitening = family.unpack(np.hstack(eta))
        return mean[:, None] + rng.standard_normal((*shape, family.size)) @ np.linalg.inv(whitening).mT
    trials = mixture.get_trials(indices)
    distribution = family.build_distribution(eta, None if trials is None else trials.astype(np.int64))
    return distribution.rvs(shape, random_state=rng)
