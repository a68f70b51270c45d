"""The `project` function: reads a model and finds the projection of the truth on it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._utils.exceptions import RootWarning, emit_warnings
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_alpha
from rdpd.misspec._candidates import CandidateSpace, Member, read_distributions
from rdpd.misspec._distributions import Distribution, is_distribution, read_truth
from rdpd.misspec._family_search import search_family
from rdpd.misspec._mixtures import MixtureSpace
from rdpd.misspec._parametric import ParametricSpace
from rdpd.misspec._projection import Projection
from rdpd.misspec._state import ModelSpace, ProjectionState


def _read_candidates(truth: Distribution, family: Any, fixed: Any, candidates: Any) -> list[Member]:
    """Return the members in `candidates`, which are distributions or values of the free parameters of `family`."""
    if not hasattr(candidates, "__iter__"):
        raise TypeError(f"candidates must be a list; got {candidates!r}.")
    candidates = list(candidates)
    if family is None or any(map(is_distribution, candidates)):
        if fixed:
            raise ValueError("fixed has no effect on candidates that are distributions. Omit it.")
        distributions = read_distributions(truth, candidates, "candidates")
        # The only parameter of such a model is the index in the list.
        return [Member(f, ["candidate"], np.array([index])) for index, f in enumerate(distributions)]
    space = ParametricSpace(truth, family, fixed, None)
    if not candidates:
        raise ValueError("candidates is empty.")
    return [space.read_member(candidate) for candidate in candidates]


def _read_space(
    truth: Distribution, family: Any, fixed: Any, bounds: Any, candidates: Any, component: Any
) -> ModelSpace:
    """Return the model that the arguments of `project` specify."""
    is_mixture = isinstance(family, str) and family.lower() == "mixture"
    if component is not None and not is_mixture:
        raise ValueError(f'component is only for family="mixture"; got family={family!r}.')
    if candidates is not None:
        if is_mixture or bounds is not None:
            raise ValueError('candidates lists the whole model, so it cannot be used with bounds or family="mixture".')
        return CandidateSpace(_read_candidates(truth, family, fixed, candidates))
    if family is None:
        raise TypeError("project needs a family, or a list of candidates=.")
    if is_mixture:
        return MixtureSpace(truth, component or "norm", fixed, bounds)
    return ParametricSpace(truth, family, fixed, bounds)


def project(
    truth: Any,
    family: Any = None,
    fixed: Mapping[str, float] | None = None,
    alpha: float = 0,
    *,
    bounds: Any = None,
    candidates: Any = None,
    component: Any = None,
) -> Projection:
    """Return the member f* of a model that is closest to the truth, at which the model's posterior concentrates.

    Parameters
    ----------
    truth : frozen scipy.stats distribution, or array_like of shape (n,)
        The true distribution, or a sample from it.
    family : str or scipy.stats distribution, optional
        A scipy.stats name or distribution, or ``"mixture"`` for all location mixtures of `component`.
    fixed : dict of str to float, optional
        Known parameters, by SciPy's names. For mixtures they are the component's, and the scale is 1 unless given.
    alpha : float, default 0
        0 minimizes the Kullback-Leibler divergence, as the ordinary posterior does. Larger values minimize the density
        power divergence, as the robust posterior does.
    bounds : dict or tuple, optional
        A dict from parameter names to ``(lower, upper)``, or only the pair for a single parameter or a mixture's atoms.
    candidates : list, optional
        A finite model: frozen distributions or, with `family`, values of its free parameters.
    component : str or scipy.stats distribution, optional
        The family of a mixture's components; ``"norm"`` by default.

    Returns
    -------
    Projection
        The closest member, with methods that compare other densities with it.

    Warns
    -----
    RootWarning
        If several members are equally close, in which case the result's `ties` lists the others, or if the search for
        a mixture does not converge.
    DataWarning
        If the divergence has no minimum in the family.

    References
    ----------
    Ramamoorthi, Sriram and Martin (2015). On posterior concentration in misspecified models. Bayesian Analysis 10(4).

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> projection = rdpd.misspec.project(stats.norm(3, 2), "norm", fixed={"scale": 1})
    >>> projection.params.round(3)
    array([3.])
    >>> print(f"{projection.kl:.3f} {projection.excess_kl(stats.norm(4, 1)):.3f}")
    0.807 0.500
    """
    alpha = read_alpha(alpha)
    with execution_context() as executor:
        truth = read_truth(truth)
        space = _read_space(truth, family, fixed, bounds, candidates, component)
        if isinstance(space, ParametricSpace):
            members, diagnostics = search_family(space, truth, alpha, executor)
        else:
            members, diagnostics = space.find_closest_members(truth, alpha, executor)
    states = [ProjectionState(truth, space, alpha, *member) for member in members]
    if len(states) > 1:
        tied_params = "; ".join(state.format_params() for state in states[:4])
        diagnostics.append(
            RootWarning(
                f"Several members are equally close to the truth ({tied_params}), so the posterior need not converge "
                "to one. The result is the first; its ties attribute holds the others."
            )
        )
    emit_warnings(diagnostics)
    return Projection(states[0], states[1:])
