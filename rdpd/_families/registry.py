"""The registry of compiled families, and lookup by name or by scipy.stats distribution."""

from typing import Any

from rdpd._families import bounded, categorical, circular, counts, location_scale, multivariate
from rdpd._families.base import Family
from rdpd._families.generic import build_generic_family
from rdpd._families.scipy_adapter import get_frozen_arguments as get_frozen_arguments
from rdpd._families.scipy_adapter import get_scipy_name, to_unfrozen
from rdpd._utils.exceptions import build_unknown_name_error

FAMILIES: tuple[Family, ...] = (
    location_scale.Normal(),
    location_scale.Laplace(),
    location_scale.AsymmetricLaplace(),
    location_scale.StudentT(),
    location_scale.Cauchy(),
    location_scale.Logistic(),
    location_scale.GumbelLeft(),
    location_scale.GumbelRight(),
    bounded.Exponential(),
    bounded.Gamma(),
    bounded.Weibull(),
    bounded.LogNormal(),
    bounded.Pareto(),
    bounded.Beta(),
    circular.VonMises(),
    categorical.Bernoulli(),
    categorical.Categorical(),
    counts.Binomial(),
    counts.Geometric(),
    counts.Poisson(),
    counts.NegativeBinomial(),
    multivariate.MultivariateNormal(),
)
FAMILIES_BY_NAME = {name: family for family in FAMILIES for name in (family.name, *family.aliases)}


def find_family(family: Any) -> Family:
    """Return the family for a name, an alias, an unfrozen scipy.stats distribution or a random variable."""
    if isinstance(family, Family):
        return family
    family = to_unfrozen(family)
    if hasattr(family, "dist"):
        raise TypeError(
            f"family is a frozen {family.dist.name} distribution. Pass it without arguments, and give any known "
            "parameters as fixed={name: value}."
        )
    if isinstance(family, str) and family.lower() in FAMILIES_BY_NAME:
        return FAMILIES_BY_NAME[family.lower()]
    from scipy import stats

    distribution_types = (stats.rv_continuous, stats.rv_discrete)
    if isinstance(family, str):
        scipy_distributions = {name: dist for name, dist in vars(stats).items() if isinstance(dist, distribution_types)}
        if family not in scipy_distributions:
            raise build_unknown_name_error("family", family, {**FAMILIES_BY_NAME, **scipy_distributions})
        family = scipy_distributions[family]
    if family is stats.multivariate_normal:
        return FAMILIES_BY_NAME["multivariate_normal"]
    if not isinstance(family, distribution_types):
        raise TypeError(f"family must be a name or a scipy.stats distribution; got {family!r}.")
    return find_compiled_family(family) or build_generic_family(family)


def find_compiled_family(dist: Any) -> Family | None:
    """Return the compiled family for `dist`, or None if it has none or is not one of SciPy's own distributions."""
    return FAMILIES_BY_NAME.get(get_scipy_name(dist) or "")
