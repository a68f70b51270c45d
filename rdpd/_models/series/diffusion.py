"""Diffusions dX = drift(X) dt + diffusion(X) dW."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rdpd._core.spec import ModelSpec
from rdpd._families.location_scale import Normal
from rdpd._models.series.diffusion_data import DiffusionData, read_path
from rdpd._models.series.model import SeriesModel
from rdpd._models.series.outlier_filter import compute_robust_spread
from rdpd._models.series.process_problem import build_process_strategy
from rdpd._models.series.processes import build_process
from rdpd._models.series.user_diffusion import UserDiffusionPredictor, build_user_strategy
from rdpd._models.series.user_model import Bounds, UserParameters
from rdpd._postestimation.fitted_model import FittedModel
from rdpd._samplers.posterior import SampleOptions
from rdpd._strategy import FitStrategy
from rdpd._utils.execution import Executor
from rdpd._utils.user_function import UserFunction, check_used


class Diffusion(SeriesModel):
    """A diffusion observed at discrete times.

    The transitions of ``"ou"`` and ``"gbm"`` are exact, as are the conditional mean and variance of ``"cir"``. Those of
    your own functions are accurate to second order in `dt`. ``safeguards=False`` and ``calibrate=False`` use the normal
    density of an Euler step.

    Parameters
    ----------
    x : array_like of shape (times,)
        The observed path, in order.
    dt : float or array_like of shape (times - 1,)
        The time between values.
    process : {"ou", "cir", "gbm"}, optional
        ``"ou"`` (the default): dX = speed (level - X) dt + volatility dW. ``"cir"``: the same, with volatility times
        the square root of X. ``"gbm"``: dX = drift X dt + volatility X dW. The speed is positive in every estimate and
        draw, as is the level of ``"cir"``.
    drift, diffusion : callable, optional
        In place of `process`, your own ``drift(x, a, ...)`` and positive ``diffusion(x, b, ...)``. They are written
        in NumPy and called with arrays that broadcast together.
    start, bounds : dict, optional
        For your own functions, as in `Markov`.
    missing : {"raise", "drop"}, default "raise"
        With ``"drop"``, the value after a gap is conditioned on the last observed value, across the longer step.

    References
    ----------
    Lee and Song (2013). Minimum density power divergence estimator for diffusion processes. Annals of the Institute of
    Statistical Mathematics 65, 213-236.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> from scipy import signal
    >>> x = 5 + signal.lfilter([0.1**0.5], [1, -0.9], np.random.default_rng(0).standard_normal(2000))
    >>> rdpd.Diffusion(x, dt=0.1).fit().params.round()
    array([1., 5., 1.])
    """

    def __init__(
        self,
        x: Any,
        dt: Any,
        process: str | None = None,
        *,
        drift: Callable[..., Any] | None = None,
        diffusion: Callable[..., Any] | None = None,
        start: Mapping[str, float] | None = None,
        bounds: Bounds | None = None,
        missing: str = "raise",
    ) -> None:
        data = read_path(x, dt, missing)
        if all(option is None for option in (drift, diffusion, start, bounds)):
            predictor: Any = build_process("ou" if process is None else process, data)
            strategy = DiffusionStrategy(build_process_strategy)
        elif process is not None:
            raise TypeError(f"Give either process or your own drift, diffusion and start; got {process!r} and both.")
        else:
            parameters = UserParameters(start, bounds)
            drift_function = UserFunction(drift, "drift", 1, parameters.names)
            diffusion_function = UserFunction(diffusion, "diffusion", 1, parameters.names)
            check_used(parameters.names, drift_function, diffusion_function)
            center = float(np.median(data.y))
            spread = compute_robust_spread(data.y - center)
            predictor = UserDiffusionPredictor(Normal(), parameters, drift_function, diffusion_function, center, spread)
            strategy = DiffusionStrategy(build_user_strategy)
        predictor.check_data(data)
        super().__init__(predictor, data, strategy)


@dataclass(frozen=True)
class DiffusionStrategy:
    """A `Strategy` that replaces the predictor by its Euler step if the safeguards are disabled."""

    build_strategy: Callable[[Any, DiffusionData], FitStrategy]  # from a predictor and the data

    def fit(self, spec: ModelSpec, data: DiffusionData, alpha: Any, safeguards: bool) -> FittedModel:
        spec = spec if safeguards else _to_euler(spec)
        return self.build_strategy(spec.predictor, data).fit(spec, data, alpha, safeguards)

    def sample(
        self,
        spec: ModelSpec,
        data: DiffusionData,
        options: SampleOptions,
        rng: np.random.Generator,
        executor: Executor,
        previous: FittedModel | None = None,
    ) -> FittedModel:
        spec = spec if options.safeguards and options.calibrate else _to_euler(spec)
        return self.build_strategy(spec.predictor, data).sample(spec, data, options, rng, executor, previous)


def _to_euler(spec: ModelSpec) -> ModelSpec:
    predictor = spec.predictor.to_euler()
    return replace(spec, family=predictor.family, predictor=predictor)
