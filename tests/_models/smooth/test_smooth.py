import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, optimize, stats

from rdpd import QuantileRegression, SmoothRegression
from rdpd._design.splines import Spline

GRID = np.linspace(0.02, 0.98, 49)
MODELS = {
    "normal": SmoothRegression,
    "median": lambda *data, **options: QuantileRegression(*data, smooth=True, **options),
}


def compute_truth(x):
    return np.sin(2 * np.pi * x) + np.exp(-50 * (x - 0.6) ** 2)


def simulate_data(rng, row_count):
    x = rng.random(row_count)
    return x, compute_truth(x) + 0.3 * rng.standard_normal(row_count)


def build_penalized_design(result, x):
    spline = result.model.spec.predictor.blocks[0].terms[1].spline
    return np.c_[np.ones(len(x)), x, spline.evaluate(x[:, None])], result.fitted.state.problem.smoothness.sqrt_precision


def test_curves_are_natural_splines_with_the_specified_roughness(rng):
    spline = Spline.from_values(0, np.sort(rng.exponential(size=200)), 12)
    knots = spline.curves.x
    reference = interpolate.CubicSpline(knots, spline.curves(knots), bc_type="natural")
    z = np.linspace(knots[0], knots[-1], 40_001)
    np.testing.assert_allclose(spline.evaluate(spline.center + spline.unit * z[:, None]), reference(z), atol=1e-9)
    extrapolated = spline.evaluate(spline.center + spline.unit * np.array([[z[-1] + 2]]))[0]
    np.testing.assert_allclose(extrapolated, reference(z[-1]) + 2 * reference(z[-1], 1), atol=1e-9)
    second_derivatives = reference(z, 2) / spline.roughness
    np.testing.assert_allclose(
        second_derivatives.T @ second_derivatives / (second_derivatives[:, 0] @ second_derivatives[:, 0]),
        np.eye(10),
        atol=2e-3,
    )


def test_normal_fit_is_the_ridge_solution_at_the_maximum_marginal_likelihood(rng):
    x, y = simulate_data(rng, 300)
    estimate = SmoothRegression(x, y).fit(0)
    B, sqrt_precision = build_penalized_design(estimate, x)
    scale = estimate.params[-1]

    def solve_ridge(log_factor):
        precision = B.T @ B / scale**2 + np.diag(np.exp(log_factor) * sqrt_precision) ** 2
        return np.linalg.solve(precision, B.T @ y / scale**2), np.linalg.slogdet(precision)[1]

    def compute_cost(log_factor):  # a flat prior on the sd subtracts 1 from the count of curves
        coefficients, log_determinant = solve_ridge(log_factor)
        return (
            log_determinant - y @ B @ coefficients / scale**2 - 2 * (np.count_nonzero(sqrt_precision) - 1) * log_factor
        )

    np.testing.assert_allclose(estimate.params[:-1], solve_ridge(0)[0], atol=1e-5)
    assert abs(optimize.minimize_scalar(compute_cost, (-1, 1)).x) < 0.03
    effective_df = 1 + estimate.edf["x0"]
    assert scale**2 == pytest.approx(np.sum((y - estimate.predict()) ** 2) / (300 - effective_df), rel=1e-3)


def test_uncalibrated_posterior_is_the_conjugate_normal(rng):
    x, y = simulate_data(rng, 200)
    model = SmoothRegression(x, y, fixed={"scale": 0.3})
    posterior = model.sample(0, prior={"coef": stats.norm(0, 5)}, calibrate=False, rng=0)
    B, sqrt_precision = build_penalized_design(posterior, x)
    covariance = np.linalg.inv(B.T @ B / 0.09 + np.diag(np.where(sqrt_precision, sqrt_precision, 0.2) ** 2))
    sd = np.sqrt(covariance.diagonal())
    assert np.abs((posterior.mean() - covariance @ B.T @ y / 0.09) / sd).max() < 0.1
    np.testing.assert_allclose(posterior.std(), sd, rtol=0.08)


def test_smooth_quantile_satisfies_the_optimality_conditions(rng):
    x, y = simulate_data(rng, 300)
    estimate = QuantileRegression(x, y, 0.8, smooth=True).fit()
    B, sqrt_precision = build_penalized_design(estimate, x)
    residuals = y - estimate.predict()
    is_zero = np.abs(residuals) < 1e-7
    prior_gradient = sqrt_precision**2 * estimate.params[:-1]
    # Zero residuals take slopes in [-0.2, 0.8] that cancel the others' and a multiple of the prior's gradient.
    loss_gradient = B[~is_zero].T @ (0.8 - (residuals[~is_zero] < 0))
    solution = optimize.lsq_linear(
        np.c_[B[is_zero].T, -prior_gradient],
        -loss_gradient,
        ([-0.2] * is_zero.sum() + [0], [0.8] * is_zero.sum() + [np.inf]),
    )
    assert is_zero.sum() < len(prior_gradient) - 2
    assert solution.cost < 1e-8


@pytest.mark.parametrize("name", MODELS)
def test_sup_norm_error_decreases_with_row_count(rng, name):
    errors = [
        np.mean(
            [
                np.abs(MODELS[name](*simulate_data(rng, row_count)).fit().predict(GRID) - compute_truth(GRID)).max()
                for _ in range(3)
            ]
        )
        for row_count in (100, 1000, 10_000)
    ]
    assert errors[2] < 0.6 * errors[1] < 0.36 * errors[0]


@pytest.mark.parametrize("name", MODELS)
def test_bands_have_nominal_coverage(rng, name):
    pointwise = []
    joint = []
    for _ in range(60):
        posterior = MODELS[name](*simulate_data(rng, 300)).sample(draws=1000, rng=rng)
        for is_covered, simultaneous in (pointwise, False), (joint, True):
            low, high = posterior.band(GRID, simultaneous=simultaneous).T
            is_covered.append((low < compute_truth(GRID)) & (compute_truth(GRID) < high))
    assert 0.92 < np.mean(pointwise) < 0.99
    assert np.all(joint, 1).mean() > 0.86  # 3 standard errors
    assert np.all(pointwise, 1).mean() < 0.8


def test_simultaneous_band_contains_the_nominal_fraction_of_draws(rng):
    model = SmoothRegression(*simulate_data(rng, 300))
    posterior = model.sample(rng=0)
    curves = posterior.draws.reshape(4000, -1)[:, :-1] @ build_penalized_design(posterior, GRID)[0].T
    low, high = posterior.band(GRID, 0.9, simultaneous=True).T
    assert ((low <= curves) & (curves <= high)).all(1).mean() == pytest.approx(0.9, abs=0.002)
    np.testing.assert_allclose(model.fit().band(GRID, 0.9, simultaneous=True).T, [low, high], atol=0.02)


def test_each_term_has_its_own_smoothing_parameter(rng):
    X = rng.random((1000, 3))
    y = np.sin(20 * X[:, 0]) + np.sin(3 * X[:, 1]) + X[:, 2] + 0.3 * rng.standard_normal(1000)
    for model in MODELS.values():
        high_frequency_df, low_frequency_df, linear_df = model(X, y).fit().edf.values()
        assert linear_df < 4
        assert 3.5 < low_frequency_df < 9 < 15 < high_frequency_df


@pytest.mark.parametrize("name", MODELS)
def test_outliers_are_excluded(rng, name):
    x, y = simulate_data(rng, 600)
    clean = MODELS[name](x[60:], y[60:]).fit(0.5).predict(GRID)
    y[:60] = y[:60] + 4
    y[0] = 1e300
    x[1] = 1e300
    posterior = MODELS[name](x, y).sample(0.5, draws=1000, rng=0)
    np.testing.assert_allclose(posterior.predict(GRID), clean, atol=0.06)
    assert posterior.outliers()[:60].all()


@pytest.mark.parametrize("name", MODELS)
def test_bands_are_equivariant_to_units_and_origins(rng, name):
    x, y = simulate_data(rng, 200)
    transformed = MODELS[name](4e11 + 1e6 * x, 1e-9 * (y + 50)).fit().band(4e11 + 1e6 * GRID)
    np.testing.assert_allclose(transformed * 1e9 - 50, MODELS[name](x, y).fit().band(GRID), atol=1e-3)


def test_prior_on_linear_terms_preserves_the_smoothness_prior(rng):
    model = SmoothRegression(*simulate_data(rng, 150))
    specified = model.sample(prior={"coef": stats.norm(0, 100)}, rng=0)
    np.testing.assert_allclose(specified.std(), model.sample(rng=0).std(), rtol=0.12)


@pytest.mark.parametrize("model_class", [SmoothRegression, QuantileRegression])
def test_formula_matches_arrays(rng, model_class):
    x, y = simulate_data(rng, 200)
    data = pd.DataFrame({"x": x, "z": rng.random(200), "g": ["u", "v"] * 100, "y": y}, index=np.arange(200) + 5)
    estimate = pickle.loads(pickle.dumps(model_class.from_formula("y ~ s(x) + z + g", data).fit()))
    from_arrays = model_class(data[["x", "z"]].assign(g=data.g == "v"), data.y, smooth=["x"]).fit()
    assert estimate.names[:5] == ["Intercept", "s(x)", "z", "g[T.v]", "s(x)[1]"]
    pd.testing.assert_frame_equal(estimate.band(data.iloc[:4]), from_arrays.band().iloc[:4])
    for formula in "y ~ s(x):z", "y ~ s(g)":
        with pytest.raises(ValueError, match="one numeric column"):
            model_class.from_formula(formula, data)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"smooth": "w"}, "Unknown column to smooth"), ({"smooth": "g"}, "at least 3"), ({"knots": 2}, "knots must")],
)
def test_invalid_terms_raise(options, message):
    with pytest.raises(ValueError, match=message):
        SmoothRegression({"x": np.arange(10), "g": np.arange(10) % 2}, np.arange(10) % 3, **options)


def test_bands_cover_a_high_quantile_of_few_rows(rng):
    truth = compute_truth(GRID) + 0.3 * stats.norm.ppf(0.9)
    is_covered = []
    for _ in range(250):
        model = QuantileRegression(*simulate_data(rng, 100), 0.9, smooth=True)
        bands = [result.band(GRID, simultaneous=True) for result in (model.fit(), model.sample(draws=600, rng=rng))]
        is_covered.append([((band[:, 0] < truth) & (truth < band[:, 1])).all() for band in bands])
    assert (np.mean(is_covered, 0) > 0.908).all()  # 3 standard errors


def test_integer_weights_equal_repeated_rows_in_smoothing_parameter_estimation(rng):
    for _ in range(10):
        x, y = simulate_data(rng, 120)
        weights = rng.integers(0, 4, 120)
        weighted = QuantileRegression(x, y, 0.7, weights=weights, smooth=True).fit()
        repeated = QuantileRegression(x.repeat(weights), y.repeat(weights), 0.7, smooth=True).fit()
        np.testing.assert_allclose(weighted.predict(GRID), repeated.predict(GRID), atol=1e-3)


def test_invalid_new_rows_raise_descriptive_errors(rng):
    data = {"a": rng.uniform(1, 2, 60), "b": rng.uniform(1, 2, 60), "y": rng.normal(size=60)}
    fit = SmoothRegression.from_formula("y ~ s(a) + np.log(b)", data).fit()
    with pytest.raises(TypeError, match="Column 'a' must be numeric"):
        fit.predict({"a": ["1,5"], "b": [1.0]})
    with pytest.raises(ValueError, match="where it is undefined"):
        fit.predict({"a": [1.5], "b": [-1.0]})
