"""Simulation of the rate at which a posterior concentrates."""

import itertools
import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rdpd._models.mixture.model import check_count
from rdpd._postestimation.prediction import compute_means
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import CalibrationWarning, RdpdWarning, SamplingWarning, emit_warnings
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import read_numbers
from rdpd.misspec._concentration_result import Concentration
from rdpd.misspec._mass_outside import build_outcome_function, check_radius
from rdpd.misspec._outcome import MAX_MEASURED_DRAWS, Outcome, summarize_distances
from rdpd.misspec._projection import Projection, get_projection_state
from rdpd.misspec._state import ProjectionState

MAX_ROWS = 10_000_000
MAX_REPLICATIONS = 1_000_000
MAX_BATCHES_PER_SIZE = 25
PILOT_ROW_RANGE = (200_000, 2_000_000)  # limits on the size of the sample whose fit replaces an unspecified centre

type Replication = Callable[[int, np.random.Generator], Outcome]  # of a row count and a random generator


@execution_context()
def _build_projection_replication(
    state: ProjectionState, radius: float, distance: Any, options: dict[str, Any]
) -> Replication:
    """Return a replication that draws independent observations from the truth of `state`."""
    compute_outcome = build_outcome_function(state, radius, distance, options)

    def run_replication(row_count: int, rng: np.random.Generator) -> Outcome:
        with execution_context():
            return compute_outcome(state.truth.draw_sample(row_count, rng), rng)

    return run_replication


def _build_simulator_replication(
    simulator: Any, radius: float, centre: Any, distance: Any, options: dict[str, Any]
) -> Replication:
    """Return a replication that samples the posterior of a model returned by `simulator`."""

    def run_replication(row_count: int, rng: np.random.Generator) -> Outcome:
        posterior = _simulate_model(simulator, row_count, rng).sample(rng=rng, **{"threads": 1} | options)
        if distance is None:
            distances = np.max([np.abs(posterior[name] - value) for name, value in centre.items()], 0)
        else:
            distances = read_numbers(distance(posterior), "The result of distance")
            if distances.size < 2 or np.isnan(distances).any():
                raise ValueError("distance must return a number for each of the posterior's draws.")
        return summarize_distances(distances, radius)

    return run_replication


def _build_prediction_distance(at: Any, centre: Any) -> Callable[[Any], Array]:
    """Return a function from a posterior to the sup norm, over the rows `at`, of each draw's prediction - `centre`."""
    values = None if centre is None else read_numbers(centre, "centre")
    if values is None or not np.isfinite(values).all():
        raise ValueError("With at=, centre must give the finite prediction of f* at each of its rows.")

    def compute_distances(posterior: Any) -> Array:
        with execution_context():
            rows = posterior.fitted.read_rows({"X": at})
            if values.shape[:1] != (len(rows),):
                raise ValueError(f"at has {len(rows)} rows, but centre has shape {values.shape}. They must match.")
            psi = posterior.fitted.select_psi(MAX_MEASURED_DRAWS)
            return np.array([np.abs(compute_means(posterior.fitted, row[None], rows) - values).max() for row in psi])

    return compute_distances


def _simulate_model(simulator: Any, row_count: int, rng: np.random.Generator) -> Any:
    """Return the result of `simulator`, checked to be a model."""
    model = simulator(row_count, rng)
    if not hasattr(model, "sample") or not hasattr(model, "fit"):
        raise TypeError(f"The function must return a model, such as Regression(X, y); got {type(model).__name__}.")
    return model


def _estimate_center(
    simulator: Any, max_row_count: int, rng: np.random.Generator, options: dict[str, Any]
) -> dict[str, float]:
    """Return the parameters of f* by name, estimated from one large pilot sample."""
    model = _simulate_model(simulator, int(np.clip(100 * max_row_count, *PILOT_ROW_RANGE)), rng)
    if hasattr(model, "component"):
        raise TypeError('A mixture has no parameters to use as centre. Pass project(truth, "mixture"), or distance=.')
    # The uncalibrated posterior has no safeguards, and they can change the limit of the estimate.
    has_safeguards = options.get("calibrate", True) and options.get("safeguards", True)
    estimate = model.fit(options.get("alpha"), **({} if has_safeguards else {"safeguards": False}))
    return dict(zip(estimate.names, estimate.params.tolist()))


def _run_batch(
    replication: Replication, row_count: int, generators: Sequence[np.random.Generator]
) -> list[tuple[Outcome, str | None]]:
    """Return an outcome for each of `generators`, with its first warning message, which a worker cannot display."""
    results = []
    for rng in generators:
        with warnings.catch_warnings(record=True, action="always", category=RdpdWarning) as caught:
            # Undercoverage is expected in a study of an uncalibrated posterior.
            warnings.simplefilter("ignore", CalibrationWarning)
            results.append((replication(row_count, rng), str(caught[0].message) if caught else None))
    return results


def _run_replications(
    replication: Replication, sizes: Array, replication_count: int, rng: np.random.Generator, n_jobs: int | None
) -> tuple[Array, list[RdpdWarning]]:
    """Return the outcomes, of shape (2, len(sizes), replication_count), and a summary of any warnings."""
    import joblib

    # Each replication has its own generator, so its outcome does not depend on the worker that runs it.
    batch_size = math.ceil(replication_count / MAX_BATCHES_PER_SIZE)
    tasks = [
        joblib.delayed(_run_batch)(replication, int(row_count), generators)
        for row_count, size_rng in zip(sizes, rng.spawn(len(sizes)))
        for generators in itertools.batched(size_rng.spawn(replication_count), batch_size, strict=False)
    ]
    # Workers that are threads share the warning filters, and may not restore them.
    with warnings.catch_warnings(), execution_context() as executor:
        batches = joblib.Parallel(n_jobs, return_as="generator")(tasks)
        results = [result for batch in executor.track_progress(batches, len(tasks), "Replications") for result in batch]
    outcomes = np.array([outcome for outcome, _ in results]).T.reshape(2, len(sizes), replication_count)
    messages = Counter(message for _, message in results if message)
    return outcomes, [
        SamplingWarning(f"{messages.total()} of {len(results)} replications warned, such as: {message}")
        for message, _ in messages.most_common(1)
    ]


def _read_sizes(sizes: Any) -> Array:
    """Return the distinct sample sizes in `sizes` as increasing integers."""
    values = read_numbers(sizes, "sizes")
    is_valid = (values >= 1) & (values <= MAX_ROWS) & (values == np.rint(values))
    if values.ndim != 1 or len(set(values)) < 2 or not is_valid.all():
        raise ValueError(f"sizes must be two or more different whole numbers from 1 to {MAX_ROWS:,}; got {sizes!r}.")
    return np.unique(values).astype(int)


def concentration(
    model: Any,
    radius: float,
    sizes: Sequence[int],
    *,
    replications: int = 100,
    centre: Any = None,
    at: Any = None,
    distance: Any = None,
    rng: Any = None,
    n_jobs: int | None = None,
    **options: Any,
) -> Concentration:
    """Simulate the posterior mass outside a ball around f* as the sample size increases, and fit its exponential rate.

    Parameters
    ----------
    model : Projection or callable
        A `Projection`, for independent observations from its truth and the posterior at its alpha. Or, for any other
        design, a function ``(n, rng)`` that simulates n rows and returns a model of them, such as a `Regression`.
    radius : float
        The radius of the ball around f*.
    sizes : sequence of int
        Two or more sample sizes.
    replications : int, default 100
        The number of simulated samples at each size.
    centre : dict of str to float, or array_like, optional
        With a function: a dict from parameter names to their values at f*; the distance is the largest absolute
        difference among them. By default it is the fit to one sample 100 times the largest size, clipped to between
        200,000 and 2,000,000 rows. With `at`: the prediction of f* at each of its rows.
    at : array_like or DataFrame, optional
        With a function: rows as `predict` takes them. The distance is then the sup norm between a draw's predictions
        at those rows and `centre`.
    distance : str or callable, optional
        With a projection, as in `mass_outside`. With a function, a function from a posterior to each draw's distance.
    rng : int or numpy.random.Generator, optional
        A seed or generator for the samples and the posterior draws.
    n_jobs : int, optional
        joblib's number of workers; ``joblib.parallel_config`` sets the default and the backend. Results do not depend
        on either.
    **options
        Passed to the model's `sample`, such as ``prior``, ``alpha`` or ``calibrate``. With a projection, see
        `mass_outside`.

    Returns
    -------
    Concentration
        The mass and mean distance for each size and replication, and the fitted rate.

    References
    ----------
    Ramamoorthi, Sriram and Martin (2015). On posterior concentration in misspecified models. Bayesian Analysis 10(4).

    Examples
    --------
    >>> import rdpd
    >>> from scipy import stats
    >>> projection = rdpd.misspec.project(stats.norm(0, 2), "norm", fixed={"scale": 1})
    >>> study = rdpd.misspec.concentration(projection, 0.5, [100, 400], replications=5, rng=0)
    >>> study.masses.shape
    (2, 5)
    >>> round(study.rate, 1)
    0.1
    """
    check_radius(radius)
    check_count(replications, "replications", MAX_REPLICATIONS)
    row_counts = _read_sizes(sizes)
    pilot_rng, replication_rng = np.random.default_rng(rng).spawn(2)
    if isinstance(model, Projection):
        if centre is not None or at is not None or "alpha" in options:
            raise TypeError("A projection sets the centre and alpha. Pass alpha to project; omit centre, at and alpha.")
        replication = _build_projection_replication(get_projection_state(model), radius, distance, options)
    elif not callable(model):
        raise TypeError(f"model must be a Projection, or a function (n, rng) that returns a model; got {model!r}.")
    else:
        if not (distance is None or (callable(distance) and centre is None)):
            raise TypeError("With a function, give either centre, or distance as a function of the posterior.")
        if at is not None:
            distance = _build_prediction_distance(at, centre)
        elif distance is None and centre is None:
            centre = _estimate_center(model, row_counts[-1], pilot_rng, options)
        elif distance is None and not (hasattr(centre, "items") and len(centre)):
            raise TypeError(f"centre must be a dict from parameter names to values; got {centre!r}.")
        replication = _build_simulator_replication(model, radius, centre, distance, options)
    (log_masses, distances), diagnostics = _run_replications(
        replication, row_counts, replications, replication_rng, n_jobs
    )
    emit_warnings(diagnostics)
    return Concentration(row_counts, float(radius), log_masses, distances, centre)
