"""Tests of predictive distributions and intervals against conjugate results, SciPy and quadrature."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from simulators import CASES, simulate_example

import rdpd

LOSSES = ["squared", "absolute", "hellinger", "zero-one"]
ORDERED_CASES = [case for case in CASES if case[0] not in ("categorical", "multivariate_normal")]
PROJECT_ROOT = Path(__file__).parents[2]


def test_normal_mean_predictive_matches_closed_form_for_each_loss(rng):
    y = rng.normal(5, 1, 4)
    z = np.linspace(2, 8, 7)
    posterior = rdpd.IID(y, fixed={"scale": 1}).sample(0, prior="flat", calibrate=False, draws=20_000, rng=0)
    for loss, variance in {"squared": 1 + 1 / 4, "hellinger": 1 + 1 / 8, "zero-one": 1}.items():
        predictive = posterior.predictive(loss=loss)
        expected = stats.norm(y.mean(), np.sqrt(variance))
        assert predictive.pdf(z) == pytest.approx(expected.pdf(z), abs=0.004)
        assert predictive.interval(0.9) == pytest.approx(expected.interval(0.9), abs=0.02)
    grid = np.linspace(-3, 13, 401)
    median = np.median(stats.norm.pdf(grid[:, None], posterior["loc"].ravel()), 1)
    expected_density = median / integrate.simpson(median, x=grid)
    assert posterior.predictive("absolute").pdf(grid) == pytest.approx(expected_density, abs=1e-3)


def test_regression_intervals_match_student_t(rng):
    X = rng.standard_normal((12, 2))
    new_X = np.array([[0.0, 0], [3, -2]])
    y = 1 + X @ [2, -1] + rng.standard_normal(12)
    posterior = rdpd.Regression(X, y).sample(0, prior="jeffreys", calibrate=False, draws=20_000, rng=0)
    design = np.c_[np.ones(12), X]
    new_design = np.c_[np.ones(2), new_X]
    coefficients, residual_sum_of_squares = np.linalg.lstsq(design, y)[:2]
    leverage = np.diag(new_design @ np.linalg.solve(design.T @ design, new_design.T))
    for kind, variance in {"observation": 1 + leverage, "mean": leverage}.items():
        scale = np.sqrt(residual_sum_of_squares / 9 * variance)
        expected = np.transpose(stats.t(9, new_design @ coefficients, scale).interval(0.9))
        assert np.abs((posterior.predict_interval(new_X, 0.9, kind) - expected).T / scale).max() < 0.15


def test_poisson_predictive_matches_negative_binomial():
    model = rdpd.IID([0, 2, 1, 3, 0], "poisson")
    posterior = model.sample(0, prior=stats.gamma(2), calibrate=False, draws=20_000, rng=0)
    predictive = posterior.predictive()
    expected = stats.nbinom(8, 6 / 7)
    z = [-1, 0, 1, 1.5, 4, np.inf]
    assert predictive.pmf(z) == pytest.approx(np.nan_to_num(expected.pmf(z)), abs=0.003)
    assert predictive.cdf(z) == pytest.approx(expected.cdf(z), abs=0.004)
    assert predictive.ppf([0, 0.1, 0.5, 0.9, 0.999, 1]).tolist() == expected.ppf([0, 0.1, 0.5, 0.9, 0.999, 1]).tolist()


@pytest.mark.parametrize(("name", "column_count"), ORDERED_CASES)
@pytest.mark.filterwarnings("ignore:.*normal approximation")
def test_distribution_functions_are_consistent_for_every_family_and_loss(name, column_count, rng):
    data = simulate_example(name, column_count, 60, rng)
    posterior = data.build_model().sample(draws=100, rng=0, method="laplace" if name != "pareto" else "auto")
    new_data = {"X": data.X[:2], **{key: value[:2] for key, value in data.options.items()}} if column_count else {}
    probabilities = np.array([[0.01], [0.3], [0.9]])
    for loss in LOSSES:
        predictive = posterior.predictive(loss=loss, **new_data)
        quantiles = predictive.ppf(probabilities)
        cdf_values = predictive.cdf(quantiles)
        assert cdf_values + predictive.sf(quantiles) == pytest.approx(1)
        # The density is computed by rdpd's kernels and the mixture cdf by SciPy, so each checks the other.
        if posterior.model.family.is_discrete:
            assert np.all((predictive.cdf(quantiles - 1) < probabilities) & (probabilities <= cdf_values))
            counts = np.arange(quantiles.max() + 1)[:, None]
            assert (predictive.pmf(counts) * (counts <= quantiles[2])).sum(0) == pytest.approx(cdf_values[2])
        else:
            assert cdf_values == pytest.approx(probabilities + 0 * cdf_values, abs=1e-7)
            grid = np.linspace(quantiles[1], quantiles[2], 201)
            assert integrate.simpson(predictive.pdf(grid), x=grid, axis=0) == pytest.approx(0.6, abs=2e-3)
        samples = predictive.rvs((500, *predictive.shape), random_state=0).reshape(500, -1)
        assert np.abs((samples <= quantiles[1]).mean(0) - cdf_values[1]).max() < 0.09


@pytest.mark.parametrize("family", ["fisk", "skewnorm"])
def test_generic_scipy_family_matches_average_over_draws(family, rng):
    distribution = getattr(stats, family)
    y = distribution(4).rvs(200, random_state=rng)
    posterior = rdpd.IID(y, family).sample(0.2, draws=40, method="laplace", rng=0)
    draw_distributions = distribution(**{name: posterior[name].ravel() for name in posterior.names})
    assert posterior.predictive().pdf(0.7) == pytest.approx(draw_distributions.pdf(0.7).mean())
    assert draw_distributions.cdf(posterior.predict_interval()[0, 1]).mean() == pytest.approx(0.975, abs=0.01)


@pytest.mark.parametrize("loss", LOSSES)
def test_categorical_and_multivariate_predictives_are_normalized(loss, rng):
    labels = rng.choice(["a", "b", "c"], 50)
    predictive = rdpd.IID(labels, "categorical").sample(draws=400, rng=0).predictive(loss=loss)
    probabilities = predictive.pmf(["a", "b", "c"])
    assert probabilities.sum() == pytest.approx(1)
    assert np.mean(predictive.rvs(4000, 0) == "b") == pytest.approx(probabilities[1], abs=0.03)
    with pytest.raises(TypeError, match="no order"):
        predictive.cdf(1)

    posterior = simulate_example("multivariate_normal", 0, 40, rng).build_model().sample(draws=100, rng=0)
    predictive = posterior.predictive(loss=loss)
    axis = np.arange(-10, 10, 0.25)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    mass = predictive.pdf(grid) / 16
    assert mass.sum() == pytest.approx(1, abs=0.005)
    assert predictive.rvs(2000, 0).mean(0) == pytest.approx(np.tensordot(mass, grid, 2), abs=0.13)
    if loss == "squared":
        densities = [
            stats.multivariate_normal(draw[:2], draw[[[2, 4], [4, 3]]]).pdf([1, 0])
            for draw in posterior.draws.reshape(-1, 5)
        ]
        assert predictive.pdf([1, 0]) == pytest.approx(np.mean(densities))


@pytest.mark.parametrize("loss", LOSSES)
def test_predictive_handles_boundary_values_and_extreme_units(loss, rng):
    y = rng.gamma(3, size=50)
    predictive, rescaled_predictive = (
        rdpd.IID(y * unit, "gamma").sample(draws=200, rng=0).predictive(loss=loss) for unit in (1, 1e-30)
    )
    assert 1e30 * rescaled_predictive.ppf([0.1, 0.9]) == pytest.approx(predictive.ppf([0.1, 0.9]), rel=1e-4)
    predictive = pickle.loads(pickle.dumps(predictive))
    z = [-1, 0, 1e300, np.inf, np.nan]
    np.testing.assert_allclose(predictive.cdf(z), [0, 0, 1, 1, np.nan], atol=1e-12)
    np.testing.assert_equal(predictive.pdf(z), [0, 0, 0, 0, np.nan])
    np.testing.assert_equal(predictive.ppf([0, 1, 2]), [0, np.inf, np.nan])
    assert np.isscalar(predictive.pdf(1))
    assert np.isfinite(predictive.logpdf(1e4))
    shifted_predictive = rdpd.IID(y + 4e11).sample(draws=200, rng=0).predictive(loss=loss)
    assert shifted_predictive.cdf(shifted_predictive.ppf(0.2)) == pytest.approx(0.2, abs=1e-3)


def test_prediction_intervals_preserve_data_frame_index(rng):
    frame = pd.DataFrame({"x": rng.standard_normal(40), "g": ["u", "v"] * 20, "y": rng.poisson(5, 40)})
    frame = frame.set_axis(range(100, 140))
    posterior = rdpd.Regression.from_formula("y ~ x + g", frame, "poisson").sample(draws=400, rng=0)
    intervals = posterior.predict_interval(frame[5:8])
    assert intervals.index.tolist() == [105, 106, 107]
    pd.testing.assert_frame_equal(intervals, posterior.predict_interval()[5:8])
    np.testing.assert_array_equal(intervals.T, posterior.predictive(frame[5:8], clean=True).interval(0.95))
    with pytest.raises(ValueError, match="doesn't broadcast against the 3 rows"):
        posterior.predictive(frame[5:8]).pmf([1, 2])
    with pytest.raises(ValueError, match="Unknown loss"):
        posterior.predictive(loss="l2")


@pytest.mark.parametrize("outlier_fraction", [0, 0.1, 0.2])
def test_prediction_intervals_have_nominal_coverage_for_inliers(outlier_fraction, rng):
    coverage = []
    for _ in range(40):
        x, errors = rng.standard_normal((2, 200))
        y = 2 * x + errors + 10 * (np.arange(200) < 200 * outlier_fraction)
        posterior = rdpd.Regression(x, y).sample(draws=400, rng=rng)
        coverage.append(np.diff(stats.norm.cdf(posterior.predict_interval(x[:5]) - 2 * x[:5, None])).mean())
    assert np.mean(coverage) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize(("table_number", "row_count", "outlier_fraction"), [(1, 20, 0.2), (2, 20, 0.1), (2, 100, 0.2)])
def test_predictive_divergences_match_reference_tables(table_number, row_count, outlier_fraction):
    alphas = (0.0, 0.5)
    replication_count = 150
    compute_divergences = runpy.run_path(PROJECT_ROOT / "examples/predictive_tables.py")["compute_divergences"]
    divergences = compute_divergences(table_number, row_count, outlier_fraction, replication_count, alphas)
    reference = pd.read_csv(PROJECT_ROOT / "tests/reference/predictive_tables.csv").query(
        "table == @table_number and n == @row_count and eps == @outlier_fraction and alpha in @alphas"
    )
    tolerance = 4 * reference.sd_per_rep * np.sqrt(1 / replication_count + 1e-4)
    assert np.all(np.abs(divergences.mean(0) - reference.exact) < tolerance)


def test_regression_study_matches_reference_values():
    compute_cell = runpy.run_path(PROJECT_ROOT / "examples/regression_figures.py")["compute_cell"]
    statistics = compute_cell(100, (2, 50, 0.2, 0.3))
    reference = pd.read_csv(PROJECT_ROOT / "tests/reference/regression_study.csv").query(
        "n == 50 and eps == 0.2 and alpha == 0.3"
    )
    for name in ("bias_b1", "mse_b0", "bias_fit5", "mse_fit5"):
        tolerance = 4 * reference[f"{name}_se"].item() * np.sqrt(1 + 1000 / 100)
        assert abs(statistics[name] - reference[name].item()) < tolerance


def test_power_law_counts_are_normalized_or_rejected(rng):
    light_tailed, heavy_tailed = (
        rdpd.IID(rng.zipf(exponent, 300), "zipf")
        .sample(0, draws=20, method="laplace", rng=0)
        .predictive(loss="hellinger")
        for exponent in (4, 1.8)
    )
    assert light_tailed.pmf(np.arange(2000)).sum() == pytest.approx(1, abs=1e-5)
    with pytest.raises(ValueError, match="likely counts"):
        heavy_tailed.pmf(1)


@pytest.mark.parametrize("name", [name for name, column_count in ORDERED_CASES if column_count and name != "bernoulli"])
def test_predict_interval_matches_full_predictive_mixture(name, rng):
    data = simulate_example(name, 2, 400, rng)
    posterior = data.build_model().sample(draws=1000, rng=0)
    new_data = data.take(slice(12))
    intervals = posterior.predict_interval(new_data.X, **new_data.options)
    full_predictive = posterior.predictive(new_data.X, clean=True, **new_data.options)
    if posterior.model.family.is_discrete:
        assert np.mean(intervals != np.transpose(full_predictive.interval())) < 0.1
    else:  # the Monte Carlo error of these probabilities is 2e-4
        np.testing.assert_allclose(full_predictive.cdf(intervals.T).T, np.tile([0.025, 0.975], (12, 1)), atol=1e-4)


def test_extrapolated_intervals_have_nominal_probability(rng):
    x = rng.normal(size=100)
    posterior = rdpd.Regression(x, x + rng.standard_cauchy(100), "cauchy").sample(0, rng=0)
    intercept, slope, scale = posterior.draws.reshape(-1, 3).T
    for new_x in 5, 60, 1e100:
        bounds = posterior.predict_interval([new_x])[0]
        coverage = np.diff([stats.cauchy.cdf(bound, intercept + slope * new_x, scale).mean() for bound in bounds])
        assert coverage == pytest.approx(0.95, abs=0.02)  # 3 standard errors of 1,000 draws
