"""Conversion of SciPy's random variables, such as `Normal` and `Mixture`, to its `rv_continuous` interface.

The rest of rdpd uses only that interface. SciPy has no public access to the operand of a transformed variable, or to
the origin of a `make_distribution` class. If those private attributes are absent, a variable is wrapped instead of
converted, which is slower but has the same density.
"""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rdpd._families.numerical import get_shape_names


def is_random_variable(value: Any) -> bool:
    """Return whether `value` is a random variable, or a class of them."""
    return hasattr(value, "icdf") and hasattr(value, "iccdf")


def get_scipy_name(dist: Any) -> str | None:
    """Return the name of the unfrozen `dist` if it is one of SciPy's own distributions, and otherwise None."""
    from scipy import stats

    name: str = dist.name
    return name if type(dist) is type(getattr(stats, name, None)) else None


def get_frozen_arguments(frozen: Any) -> dict[str, Any]:
    """Return the arguments of a `frozen` scipy.stats distribution by name, with the defaults for loc and scale."""
    names = [*get_shape_names(frozen.dist), "loc", "scale"]
    return {"loc": 0.0, "scale": 1.0} | dict(zip(names, frozen.args)) | frozen.kwds


def freeze_distribution(dist: Any, arguments: Mapping[str, Any]) -> Any:
    """Return ``dist(**arguments)``, without the 0.5 ms that SciPy spends on regenerating its docstrings."""
    frozen = copy.copy(_get_frozen_template(dist))
    frozen.args = ()
    frozen.kwds = dict(arguments)
    if dist.numargs:  # `a` and `b` are the support at location 0 and scale 1, which only shapes can change
        frozen.a, frozen.b = dist.support(*(arguments[name] for name in get_shape_names(dist)))
    return frozen


@functools.lru_cache(maxsize=64)
def _get_frozen_template(dist: Any) -> Any:
    return dist(*[1] * dist.numargs)


def to_frozen(distribution: Any, argument_name: str) -> Any:
    """Return a random variable as a frozen distribution, and ``t(inf)`` as a normal. Return anything else unchanged."""
    if is_random_variable(distribution) and not isinstance(distribution, type):
        from rdpd._families.variable_wrappers import restore_normals

        distribution = freeze_distribution(*_convert_variable(restore_normals(distribution), argument_name))
    if getattr(getattr(distribution, "dist", None), "name", None) == "t" and get_scipy_name(distribution.dist):
        from scipy import stats

        arguments = get_frozen_arguments(distribution)
        if np.array_equal(arguments.pop("df"), np.inf):
            return freeze_distribution(stats.norm, arguments)
    return distribution


def to_unfrozen(family: Any) -> Any:
    """Return the unfrozen distribution for a class of random variables, or for one that is a family's standard form.

    Return a frozen distribution for a variable whose parameters would be lost, and anything else unchanged.
    """
    if not is_random_variable(family):
        return family
    from scipy import stats

    from rdpd._families.variable_wrappers import wrap_class

    if isinstance(family, type):
        builtin = {stats.Normal: "norm", stats.Logistic: "logistic", stats.Uniform: "uniform", stats.Binomial: "binom"}
        return getattr(stats, builtin[family]) if family in builtin else _find_origin(family) or wrap_class(family)
    frozen = to_frozen(family, "family")
    arguments = get_frozen_arguments(frozen)
    is_standard = len(arguments) == 2 and np.all(arguments["loc"] == 0) and np.all(arguments["scale"] == 1)
    return frozen.dist if is_standard else frozen


def _find_origin(variable_class: type) -> Any:
    """Return the `rv_continuous` or `rv_discrete` from which `make_distribution` built `variable_class`, or None."""
    from scipy import stats

    formulas = (vars(variable_class).get(f"_{name}_formula") for name in ("logpdf", "pdf", "logpmf", "pmf"))
    owners = (getattr(formula, "__self__", None) for formula in formulas)
    return next((owner for owner in owners if isinstance(owner, stats.rv_continuous | stats.rv_discrete)), None)


def _convert_variable(variable: Any, argument_name: str) -> tuple[Any, dict[str, Any]]:
    """Return an unfrozen distribution and the arguments with which it equals `variable`."""
    from rdpd._families.variable_wrappers import wrap_variable

    if equivalent := _find_equivalent(variable):
        return equivalent
    arguments = {}
    if operand := _get_operand(variable, "ShiftedScaledDistribution"):
        is_reflected = np.ndim(variable.scale) == 0 and variable.scale < 0
        arguments = {"loc": variable.loc, "scale": -variable.scale if is_reflected else variable.scale}
        variable = -operand if is_reflected else operand
    if np.ndim(variable.support()[0]):
        raise ValueError(
            f"{argument_name} must have scalar parameters, apart from a positive factor and a shift that are applied "
            f"last; got {variable}. Use a distribution that scipy.stats defines, whose parameters may all be arrays."
        )
    truncated_operand = _get_operand(variable, "TruncatedDistribution")
    return wrap_variable(variable, truncated_operand and _find_equivalent(truncated_operand)), arguments


def _get_operand(variable: Any, class_name: str) -> Any:
    """Return the variable that `variable` transforms if its class is named `class_name`, and otherwise None."""
    return getattr(variable, "_dist", None) if type(variable).__name__ == class_name else None


def _find_equivalent(variable: Any) -> tuple[Any, dict[str, Any]] | None:
    """Return an existing unfrozen distribution and the arguments with which it equals `variable`, or None."""
    from scipy import stats

    if type(variable) is stats.Normal or type(variable).__name__ == "StandardNormal":
        return stats.norm, {"loc": variable.mu, "scale": variable.sigma}
    if type(variable) is stats.Logistic:
        return stats.logistic, {}
    if type(variable) is stats.Uniform:
        return stats.uniform, {"loc": variable.a, "scale": variable.b - variable.a}
    if type(variable) is stats.Binomial:
        return stats.binom, {"n": variable.n, "p": variable.p}
    if origin := _find_origin(type(variable)):
        return origin, {name: getattr(variable, name) for name in get_shape_names(origin)}
    if operand := _get_operand(variable, "ShiftedScaledDistribution"):
        return _apply_shift_and_scale(_find_equivalent(operand), variable.loc, variable.scale)
    operand = getattr(variable, "_dist", None)
    dist, arguments = (operand and _find_equivalent(operand)) or (None, {})
    if dist is not stats.norm:
        return None
    if _get_operand(variable, "TruncatedDistribution"):
        lower, upper = ((bound - arguments["loc"]) / arguments["scale"] for bound in variable.support())
        return stats.truncnorm, {"a": lower, "b": upper, **arguments}
    if _get_operand(variable, "MonotonicTransformedDistribution") and getattr(variable, "_g", None) is np.exp:
        return stats.lognorm, {"s": arguments["scale"], "scale": np.exp(arguments["loc"])}
    if _get_operand(variable, "FoldedDistribution") and np.ndim(arguments["loc"]) == 0 and arguments["loc"] == 0:
        return stats.halfnorm, arguments
    return None


def _apply_shift_and_scale(
    equivalent: tuple[Any, dict[str, Any]] | None, loc: Any, scale: Any
) -> tuple[Any, dict[str, Any]] | None:
    """Return the equivalent of ``loc + scale * X``, given the `equivalent` of X, or None if there is none."""
    if equivalent is None:
        return None
    dist, arguments = equivalent
    is_symmetric = get_scipy_name(dist) in ("norm", "logistic", "t", "cauchy", "laplace")
    # An array of factors with a negative element gives invalid arguments, since no one distribution has both signs.
    if not is_symmetric and np.ndim(scale) == 0 and scale < 0:
        return None
    total_scale = (np.abs(scale) if is_symmetric else scale) * arguments.get("scale", 1.0)
    return dist, arguments | {"loc": loc + scale * arguments.get("loc", 0.0), "scale": total_scale}
