"""The posterior mass outside a ball around a projection, for independent observations."""

import numbers
from typing import Any

import numpy as np

from rdpd._utils.exceptions import build_unknown_name_error
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_numbers
from rdpd.misspec._candidates import CandidateSpace
from rdpd.misspec._exact_mass import tabulate_candidates, tabulate_one_parameter
from rdpd.misspec._mixtures import MixtureSpace
from rdpd.misspec._outcome import OutcomeFunction
from rdpd.misspec._parametric import ParametricSpace
from rdpd.misspec._projection import Projection, get_projection_state
from rdpd.misspec._sampled_mass import build_family_sampler, build_mixture_sampler
from rdpd.misspec._state import ProjectionState

DENSITY_DISTANCES = ("weighted_l1", "l1")


def check_radius(radius: Any) -> None:
    """Raise ValueError unless `radius` is a finite, positive number."""
    if not (isinstance(radius, numbers.Real) and 0 < float(radius) < np.inf):
        raise ValueError(f"radius must be a positive number; got {radius!r}.")


def build_outcome_function(
    state: ProjectionState, radius: float, distance: Any, options: dict[str, Any]
) -> OutcomeFunction:
    """Return the function from a sample to its posterior's outcome: exact where possible, and otherwise from draws."""
    space = state.space
    distance = distance or ("params" if isinstance(space, ParametricSpace) else "weighted_l1")
    valid_distances = DENSITY_DISTANCES if isinstance(space, MixtureSpace) else ("params", *DENSITY_DISTANCES)
    if distance not in valid_distances:
        raise build_unknown_name_error("distance", distance, valid_distances)
    if isinstance(space, MixtureSpace):
        if state.alpha:
            raise ValueError(
                f"A mixture's posterior has alpha = 0, so it needs a projection with alpha = 0; got {state.alpha:g}."
            )
        return build_mixture_sampler(state, space, radius, distance, options)
    sampler_options = sorted(options.keys() - {"prior"})
    if isinstance(space, CandidateSpace):
        if sampler_options:
            raise TypeError(
                f"The posterior on candidates is exact, and takes only a prior; got {', '.join(sampler_options)}."
            )
        return tabulate_candidates(state, space, radius, distance, options.get("prior"))
    if len(space.names) == 1 and not sampler_options:
        return tabulate_one_parameter(state, space, radius, distance, options.get("prior"))
    return build_family_sampler(state, space, radius, distance, options)


def mass_outside(
    projection: Projection, y: Any, radius: float, *, distance: str | None = None, rng: Any = None, **options: Any
) -> Any:
    """Return the posterior mass further than `radius` from f*, under the projection's model and alpha.

    The posterior is Ghosh and Basu's, which is the ordinary one at alpha = 0. For candidates, and for a family with
    one free parameter, the mass is computed exactly, however small. Otherwise it is a fraction of draws.

    Parameters
    ----------
    projection : Projection
        The result of `project`, which specifies the model, alpha and f*.
    y : array_like of shape (n,) or (sample_count, n)
        A sample, or a matrix with a sample in each row.
    radius : float
        The radius of the ball around f*.
    distance : {"params", "weighted_l1", "l1"}, optional
        ``"params"`` is the largest absolute difference in any parameter, and is the default for a family.
        ``"weighted_l1"`` is the default otherwise. See `Projection.weighted_l1` and `Projection.l1`.
    rng : int or numpy.random.Generator, optional
        A seed or generator for the posterior draws.
    **options
        ``prior``: for candidates a mass for each, and otherwise as in the model's `sample`. By default it is uniform
        on candidates and between finite bounds, and otherwise weakly informative. Any other option, such as
        ``calibrate=True``, is passed to `sample`, and makes the mass a fraction of draws.

    Returns
    -------
    float or ndarray of shape (sample_count,)
        The posterior mass outside the ball, for each sample.

    References
    ----------
    Ghosh and Basu (2016). Robust Bayes estimation using the density power divergence. Annals of the Institute of
    Statistical Mathematics 68(2).

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> projection = rdpd.misspec.project(stats.norm(0, 2), "norm", fixed={"scale": 1})
    >>> print(f"{rdpd.misspec.mass_outside(projection, [-3, -1, 1, 3], radius=1):.3f}")
    0.045
    """
    samples = read_numbers(y, "y")
    if samples.ndim not in (1, 2) or not np.isfinite(samples).all():
        raise ValueError(
            "y must be a sample, or a matrix with a sample in each row, with no missing or infinite value."
        )
    check_radius(radius)
    with execution_context() as executor:
        compute_outcome = build_outcome_function(get_projection_state(projection), radius, distance, options)
        rng = np.random.default_rng(rng)
        outcomes = executor.map(lambda sample: compute_outcome(sample, rng), list(np.atleast_2d(samples)), "Posteriors")
        return np.exp([log_mass for log_mass, _ in outcomes]).reshape(samples.shape[:-1])[()]
