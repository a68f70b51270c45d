"""The functions by which a model's results answer their methods."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rdpd._postestimation.confidence import compute_wald_intervals
from rdpd._postestimation.diagnostics import compute_row_weights, describe_screening, flag_outliers
from rdpd._postestimation.posterior_terms import compute_log_priors
from rdpd._postestimation.prediction import compute_pointwise_log_densities, predict_intervals, predict_means
from rdpd._postestimation.replicates import draw_replicates


@dataclass(frozen=True)
class PostEstimation:
    """Each function takes a `FittedModel` and then the keyword arguments in its comment, and must be picklable.

    The defaults serve independent rows. None means that the model lacks the feature.
    """

    compute_weights: Callable[..., Any] = compute_row_weights
    flag_outliers: Callable[..., Any] = flag_outliers  # rate
    describe_fit: Callable[..., list[str]] = describe_screening  # returns lines for the printed summary
    compute_confidence_intervals: Callable[..., Any] = compute_wald_intervals  # level
    compute_log_densities: Callable[..., Any] = compute_pointwise_log_densities
    compute_log_priors: Callable[..., dict[str, Any]] = compute_log_priors
    draw_replicates: Callable[..., Any] | None = draw_replicates  # row_indices, rng
    predict: Callable[..., Any] = predict_means  # clean, and the new rows' arguments
    predict_interval: Callable[..., Any] = predict_intervals  # level, kind, and the new rows' arguments
    band: Callable[..., Any] | None = None  # level, simultaneous, and the new rows' arguments
    share_below: Callable[..., float] | None = None
    forecast: Callable[..., Any] | None = None  # steps, level, rng, and the future's arguments
