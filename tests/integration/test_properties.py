"""Property-based tests of the invariances that every registered family and model must satisfy."""

import os
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose
from simulators import MODELS

import rdpd
from rdpd._kernels.simd import AVAILABLE

ROW_COUNT = 150
FAST_SETTINGS = settings(max_examples=4, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
SEEDS = st.integers(0, 1000)
EXPONENTS = st.floats(-12, 12)


def simulate_data(name, seed=0, contaminated=True):
    # GARCH requires a long series to exhibit volatility clustering.
    row_count = ROW_COUNT * (8 if name == "GARCH" else 1)
    # Outliers are indistinguishable from the tails of a t distribution.
    has_outliers = contaminated and not name.endswith(" t")
    return MODELS[name].simulate(2, row_count, np.random.default_rng(seed), has_outliers)


def parametrize_models(predicate=lambda name: True):
    return pytest.mark.parametrize("name", [name for name in MODELS if predicate(name)])


def create_trait_filter(trait):
    def predicate(name):
        return trait in MODELS[name].traits

    return predicate


def get_tolerance(name):
    """Return the tolerance for model `name`, in standard errors.

    A Laplace objective has a local optimum at every nondifferentiable point, so rounding error can select an
    adjacent optimum.
    """
    return 1 if "laplace" in name else 1e-3


def assert_same_fit(name, reference_fit, transformed_fit, unit=1.0, origin=0.0):
    """Assert that the weights agree, and that the fitted values agree after `origin` and `unit` are removed."""
    tolerance = get_tolerance(name) / 10
    expected = np.asarray(reference_fit.predict())
    assert_allclose((np.asarray(transformed_fit.predict()) - origin) / unit, expected, rtol=tolerance, atol=tolerance)
    assert_allclose(transformed_fit.weights, reference_fit.weights, atol=tolerance)


@parametrize_models(create_trait_filter("exchangeable"))
@FAST_SETTINGS
@given(SEEDS)
def test_fit_does_not_depend_on_row_order(name, seed):
    data = simulate_data(name, seed)
    permutation = np.random.default_rng(seed).permutation(ROW_COUNT)
    fit = data.build_model().fit()
    shuffled_fit = data.take(permutation).build_model().fit()
    tolerance = get_tolerance(name) / 10
    assert_allclose(shuffled_fit.predict(), np.asarray(fit.predict())[permutation], rtol=tolerance, atol=tolerance)
    if "mixture" not in name:  # the small-sample correction depends on the initial point
        assert_allclose(shuffled_fit.se, fit.se, rtol=max(get_tolerance(name), 0.02))


@parametrize_models(create_trait_filter("weights"))
@FAST_SETTINGS
@given(SEEDS)
def test_integer_weights_equal_repeated_rows(name, seed):
    data = simulate_data(name, seed)
    repeat_counts = np.random.default_rng(seed).integers(0, 4, ROW_COUNT)
    weighted_fit = data.build_model(weights=repeat_counts).fit()
    repeated_fit = data.take(np.arange(ROW_COUNT).repeat(repeat_counts)).build_model().fit()
    # The safeguard of a classification model and the knots of a spline are computed from a subsample of the rows.
    tolerance = max(get_tolerance(name), 0.3 if data.family in ("bernoulli", "categorical") else 0)
    if name in ("regression with scale_X", "smooth"):  # row scales and smoothing parameters converge only coarsely
        tolerance = 0.05
    if name == "quantile nonlinear":  # its check loss is not convex, and has adjacent local optima
        tolerance = 1
    assert (np.abs(weighted_fit.params - repeated_fit.params) <= tolerance * repeated_fit.se).all()
    assert_allclose(weighted_fit.se, repeated_fit.se, rtol=max(tolerance, 0.03))


@parametrize_models(create_trait_filter("linear"))
@FAST_SETTINGS
@given(SEEDS, EXPONENTS, st.floats(-1e4, 1e4))
def test_predictions_do_not_depend_on_column_scale_or_origin(name, seed, exponent, origin):
    data = simulate_data(name, seed)
    transformed = data._replace(X=data.X.copy())
    transformed.X[:, 0] = (data.X[:, 0] + origin) * 10**exponent
    assert_same_fit(name, data.build_model().fit(), transformed.build_model().fit())
    posterior = data.build_model().sample(draws=200, rng=0)
    transformed_posterior = transformed.build_model().sample(draws=200, rng=0)
    tolerance = get_tolerance(name) / 10
    assert_allclose(transformed_posterior.predict(), posterior.predict(), rtol=tolerance, atol=tolerance)


@parametrize_models(create_trait_filter("units"))
@FAST_SETTINGS
@given(SEEDS, EXPONENTS, st.floats(-1e4, 1e4))
def test_fit_is_consistent_under_affine_response_transform(name, seed, exponent, origin):
    data = simulate_data(name, seed)
    origin = origin * 10**exponent if "origin" in MODELS[name].traits else 0.0
    transformed = data._replace(y=data.y * 10**exponent + origin)
    assert_same_fit(name, data.build_model().fit(), transformed.build_model().fit(), 10**exponent, origin)


@parametrize_models(create_trait_filter("alpha"))
def test_small_alpha_approximates_ordinary_posterior(name):
    model = simulate_data(name, contaminated=False).build_model()
    with warnings.catch_warnings(action="ignore", category=rdpd.CalibrationWarning):
        ordinary_posterior, small_alpha_posterior = (model.sample(alpha, calibrate=False, rng=0) for alpha in (0, 1e-9))
    width = np.diff(ordinary_posterior.interval(0.68))[:, 0]
    errors = np.abs(small_alpha_posterior.interval(0.68) - ordinary_posterior.interval(0.68)).max(1)
    assert (errors < 0.12 * width).all()


@parametrize_models(
    lambda name: "alpha" in MODELS[name].traits and simulate_data(name).family not in ("bernoulli", "categorical")
)
def test_single_outlier_has_bounded_influence(name):
    data = simulate_data(name, contaminated=False)
    fit = data.build_model().fit(0.5)
    for value in 10.0 ** np.array([2, 4, 14, 100, 300]):
        y = data.y.copy()
        is_discrete = fit.model.family.is_discrete
        y[70] = {"beta": 1 / (1 + value), "binom": 0}.get(data.family, min(value, 1e15) if is_discrete else value)
        contaminated_fit = data._replace(y=y).build_model().fit(0.5)
        assert (np.abs(contaminated_fit.params - fit.params) < (1.2 + 2 * get_tolerance(name)) * fit.se).all()
    posterior = contaminated_fit.model.sample(0.5, draws=400, rng=0)
    tolerance = 1.5 * np.maximum(contaminated_fit.se, posterior.std())
    assert (np.abs(posterior.median() - contaminated_fit.params) < tolerance).all()


@parametrize_models()
def test_finite_input_never_gives_nan_silently(name):
    successes = []

    @settings(FAST_SETTINGS, max_examples=25)
    @given(st.data(), st.sampled_from([30, 1, 2, 3, 5, 8, 12, 16]), st.sampled_from([0, 0.5, 2]))
    def check_example(hypothesis_data, row_count, alpha):
        example = simulate_data(name).take(slice(row_count))
        X, y = (hypothesis_data.draw(corrupt_array(array)) for array in (example.X, example.y))
        alpha = alpha if "alpha" in MODELS[name].traits else 0
        successes.append(check_fit_outcome(name, example._replace(X=X, y=y), alpha))

    check_example()
    assert sum(successes) >= 2


@st.composite
def corrupt_array(draw, array):
    """Return `array` with some or all values replaced. If all were always replaced, most families would reject it."""
    existing_values = st.sampled_from(array.ravel().tolist() or [0])
    values = st.one_of(existing_values, st.integers(0, 3).map(float), st.floats(0, 1), st.floats(-1.7e308, 1.7e308))
    elements = draw(st.sampled_from([values, existing_values]))
    replacements = draw(arrays.arrays(np.float64, array.shape, elements=elements))
    return np.where(draw(arrays.arrays(bool, array.shape)), replacements, array)


def check_fit_outcome(name, example, alpha):
    """Return whether fitting succeeds, and assert that a failure raises ValueError and that a NaN has a warning."""
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        try:
            model = example.build_model()
            method = "auto" if "mixture" in name else "laplace"
            fit = model.fit(alpha)
            posterior = model.sample(alpha, draws=40, method=method, rng=0)
        except ValueError as error:
            assert type(error) is ValueError  # noqa: PT017
            assert str(error).endswith(".")  # noqa: PT017
            return False
        outputs = [fit.params, posterior.interval(), *([] if "mixture" in name else [fit.interval()])]
    assert all(issubclass(warning.category, rdpd.RdpdWarning) for warning in caught_warnings)
    assert caught_warnings or not any(np.isnan(output).any() for output in outputs)
    return True


UNPICKLE_SCRIPT = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    posteriors = pickle.load(file)
outputs = {
    name: (posterior.predict(), posterior.interval(), posterior.model.fit().predict())
    for name, posterior in posteriors.items()
}
sys.stdout.buffer.write(pickle.dumps(outputs))
"""


@pytest.fixture(scope="module")
def pickled_posteriors(tmp_path_factory):
    posteriors = {name: simulate_data(name).build_model().sample(draws=200, rng=0) for name in MODELS}
    path = tmp_path_factory.mktemp("pickled_posteriors") / "results.pickle"
    path.write_bytes(pickle.dumps(posteriors))
    return posteriors, path


@pytest.mark.parametrize("instruction_set", AVAILABLE)
def test_unpickled_results_agree_on_every_instruction_set(instruction_set, pickled_posteriors):
    posteriors, path = pickled_posteriors
    command = [sys.executable, "-P", "-c", UNPICKLE_SCRIPT, path]
    process = subprocess.run(
        command, env=os.environ | {"RDPD_SIMD": instruction_set}, stdout=subprocess.PIPE, check=True
    )
    outputs = pickle.loads(process.stdout)
    for name, posterior in posteriors.items():
        predictions, intervals, refit_predictions = outputs[name]
        assert_allclose(predictions, posterior.predict(), rtol=1e-9, atol=1e-12, err_msg=name)
        assert_allclose(intervals, posterior.interval(), rtol=1e-12, err_msg=name)
        tolerance = get_tolerance(name) / 10
        expected = posterior.model.fit().predict()
        assert_allclose(refit_predictions, expected, rtol=tolerance, atol=tolerance, err_msg=name)
