"""`rv_continuous` and `rv_discrete` subclasses that call a SciPy random variable. Importing them loads scipy.stats."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from scipy import stats

from rdpd._families.numerical import get_shape_names
from rdpd._utils.arrays import Array


def restore_normals(variable: Any) -> Any:
    """Return `variable` with the right class for each `Normal` in it.

    In SciPy 1.18, copying or pickling ``Normal(mu=1, sigma=2)`` gives a standard normal that only stores `mu` and
    `sigma`. scikit-learn's `clone`, process pools and saved results all copy a prior.
    """
    if type(variable) is stats.Mixture:
        return stats.Mixture(list(map(restore_normals, variable.components)), weights=variable.weights)
    if (operand := getattr(variable, "_dist", None)) is not None:
        variable = copy.copy(variable)
        vars(variable)["_dist"] = restore_normals(operand)
        variable.reset_cache()
    elif type(variable).__name__ == "StandardNormal":
        return stats.Normal(**getattr(variable, "_original_parameters", {}))
    return variable


def _delegate_to(method_name: str) -> Callable[..., Array]:
    """Return a method of SciPy's subclass protocol that calls the variable's method `method_name`."""

    def call_variable(self: "_VariableWrapper", x: Array, *shapes: Array) -> Array:
        return getattr(self.get_variable(*shapes), method_name)(x)

    return call_variable


class _VariableWrapper:
    """The methods that both kinds share. `source` is a variable, or a class of variables whose parameters are shapes.

    If `source` is a truncated variable, `untruncated` may hold its operand as (unfrozen distribution, arguments).
    """

    shapes: str | None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        return object.__new__(cls)  # that of rv_discrete accepts only its own keywords

    def __init__(self, source: Any, untruncated: Any = None, **options: Any) -> None:
        self.source = source
        self.untruncated = untruncated
        super().__init__(**options)

    def _updated_ctor_param(self) -> dict[str, Any]:
        options = super()._updated_ctor_param()  # type: ignore[misc]
        return options | {"source": self.source, "untruncated": self.untruncated}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"source": restore_normals(state["source"])})  # type: ignore[misc]

    def get_variable(self, *shapes: Any) -> Any:
        if not isinstance(self.source, type):
            return self.source
        return self.source(**dict(zip(get_shape_names(self), shapes)))

    def _get_support(self, *shapes: Any) -> tuple[Any, Any]:
        return self.get_variable(*shapes).support()

    def _argcheck(self, *shapes: Any) -> Any:
        return ~np.isnan(self._get_support(*shapes)[0])

    def _rvs(self, *shapes: Any, size: Any = None, random_state: Any = None) -> Array:
        if shapes:  # a variable would append the shape of its parameters to `size`
            return self.get_variable(*shapes).icdf(random_state.uniform(size=size))
        return self.get_variable().sample(size, rng=random_state)

    def _munp(self, order: int, *shapes: Any) -> Any:
        return self.get_variable(*shapes).moment(int(order))

    _cdf = _delegate_to("cdf")
    _sf = _delegate_to("ccdf")
    _ppf = _delegate_to("icdf")
    _isf = _delegate_to("iccdf")


class ContinuousWrapper(_VariableWrapper, stats.rv_continuous):
    _pdf = _delegate_to("pdf")
    _logpdf = _delegate_to("logpdf")

    def logpdf(self, x: Any, *args: Any, **kwds: Any) -> Any:
        # A Markov chain evaluates a prior at single points, where the checks in rv_continuous would triple the cost.
        return super().logpdf(x, *args, **kwds) if args or kwds else self.get_variable().logpdf(x)

    def compute_breakpoints(self, *shapes: float) -> Array:
        """Return points that locate the mass, and the endpoints of each mixture component's support."""
        variable = self.get_variable(*shapes)
        components = getattr(variable, "components", [variable])
        return np.concatenate([[*each.icdf([0.01, 0.5, 0.99]), *each.support()] for each in components])


class DiscreteWrapper(_VariableWrapper, stats.rv_discrete):
    _pmf = _delegate_to("pmf")
    _logpmf = _delegate_to("logpmf")


def wrap_variable(variable: Any, untruncated: Any) -> Any:
    """Return an unfrozen distribution without shapes that equals `variable`, whose parameters are scalars."""
    # SciPy doesn't export its base classes, and the pmf of a transformed variable raises RecursionError.
    is_discrete = any(base.__name__ == "DiscreteDistribution" for base in type(variable).__mro__)
    wrapper_class = DiscreteWrapper if is_discrete else ContinuousWrapper
    return wrapper_class(variable, untruncated, name=type(variable).__name__, shapes="")


def wrap_class(variable_class: type) -> Any:
    """Return an unfrozen distribution whose shapes are the parameters of `variable_class`."""
    parameterizations = getattr(variable_class, "_parameterizations", None)
    names = list(parameterizations[0].parameters) if parameterizations else []
    if parameterizations is None or {"loc", "scale"} & set(names):
        raise TypeError(
            f"family can't be the class {variable_class.__name__}: its parameters must be shapes, to which rdpd adds "
            "loc and scale. Pass an instance with location 0 and scale 1."
        )
    return ContinuousWrapper(variable_class, name=variable_class.__name__, shapes=", ".join(names))
