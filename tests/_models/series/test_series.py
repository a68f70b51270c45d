"""Autoregressions, GARCH and diffusions: their likelihoods, constraints, safeguards and forecasts."""

import pickle

import numpy as np
import pandas as pd
import pytest
from arch import arch_model
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats
from simulators import series as simulators
from statsmodels.tsa.ar_model import AutoReg

import rdpd

DT = 0.1


def simulate_autoregression(rng, length=600, lags=(0.6,)):
    return 2 + signal.lfilter([1], [1, *-np.array(lags)], rng.standard_normal(length + 200))[200:]


def simulate_garch(rng, length=600, omega=0.1, a=0.2, b=0.7):
    values = []
    variance = 1.0
    for z in rng.standard_normal(length):
        values.append(variance**0.5 * z)
        variance = omega + a * values[-1] ** 2 + b * variance
    return np.array(values)


def simulate_counts(rng, length=600, omega=1.5, a=0.4, b=0.35):
    values = []
    mean = omega / (1 - a - b)
    for _ in range(length):
        values.append(rng.poisson(mean))
        mean = omega + a * values[-1] + b * mean
    return np.array(values, float)


def simulate_cir(rng, length=600):
    return simulators.simulate_cir(rng, length, 1, 2, 0.4, DT)


def simulate_gbm(rng, length=600):
    return simulators.simulate_gbm(rng, length, 0.03, 0.1, DT)


# Name: (a clean series, its model, the innovations' sd, the true parameters).
CASES = {
    "weak": (lambda rng, length=600: simulate_autoregression(rng, length, [0.3]), rdpd.AR, 1, [1.4, 0.3, 1]),
    "strong": (lambda rng, length=600: simulate_autoregression(rng, length, [0.95]), rdpd.AR, 1, [0.1, 0.95, 1]),
    "order 2": (
        lambda rng, length=600: simulate_autoregression(rng, length, [0.5, 0.3]),
        lambda y: rdpd.AR(y, 2),
        1,
        [0.4, 0.5, 0.3, 1],
    ),
    "garch": (simulate_garch, rdpd.GARCH, 1, [0, 0.1, 0.2, 0.7]),
    "poisson": (simulate_counts, rdpd.PoissonAR, 2.5, [1.5, 0.4, 0.35]),
    "ou": (
        lambda rng, length=600: simulate_autoregression(rng, length, [0.9]),
        lambda x: rdpd.Diffusion(x, DT),
        1,
        [-np.log(0.9) / DT, 2, (-2 * np.log(0.9) / DT / (1 - 0.9**2)) ** 0.5],
    ),
    "cir": (simulate_cir, lambda x: rdpd.Diffusion(x, DT, "cir"), 0.2, [1, 2, 0.4]),
    "gbm": (simulate_gbm, lambda x: rdpd.Diffusion(x, DT, "gbm"), 0.1, [0.03, 0.1]),
}
parametrize_cases = pytest.mark.parametrize("name", CASES)


def build_case(name, seed=0, length=600):
    simulate, build_model, *_ = CASES[name]
    return simulate(np.random.default_rng(seed), length), build_model


def add_outliers(rng, y, sd):
    y = y.copy()
    indices = rng.choice(len(y), round(0.03 * len(y)), replace=False)
    y[indices] += np.ceil(sd * 10 ** rng.uniform(1, 3, len(indices)))
    return y, indices


def run_recursion(x, omega, a, b, backcast_values):
    backcast = np.average(backcast_values[:75], weights=0.94 ** np.arange(75))
    return signal.lfilter([1], [1, -b], omega + a * np.r_[backcast, x], zi=[b * backcast])[0]


def get_conditionals(name, y, params):
    """Return the values that have a likelihood term, and their conditional distributions."""
    x = y[:-1]
    if name == "garch":
        return y, stats.norm(
            params[0], run_recursion((y - params[0]) ** 2, *params[1:], (y - y.mean()) ** 2)[:-1] ** 0.5
        )
    if name == "poisson":
        return y, stats.poisson(run_recursion(y, *params, y)[:-1])
    if name == "order 2":
        return y[2:], stats.norm(params[0] + params[1] * y[1:-1] + params[2] * y[:-2], params[3])
    if name == "gbm":
        return y[1:], stats.norm(x + params[0] * x * DT, params[1] * x * DT**0.5)
    if name in ("ou", "cir"):
        return y[1:], stats.norm(x + params[0] * (params[1] - x) * DT, params[2] * (DT * x ** (name == "cir")) ** 0.5)
    return y[1:], stats.norm(params[0] + params[1] * x, params[2])


def compute_published_objective(name, y, params, alpha):
    """Return the objective by Ghosh and Basu's equation (10)."""
    values, distribution = get_conditionals(name, y, params)
    if name == "poisson":
        density = distribution.pmf(values)
        integral = (distribution.pmf(np.c_[:200]) ** (1 + alpha)).sum(0)
    else:
        density = distribution.pdf(values)
        integral = (2 * np.pi * distribution.var()) ** (-alpha / 2) / np.sqrt(1 + alpha)
    return ((density**alpha - 1) / alpha - integral / (1 + alpha)).sum()


@parametrize_cases
@pytest.mark.parametrize("alpha", [0.2, 0.8])
def test_objective_without_safeguards_equals_the_published_formula(name, alpha):
    y, build_model = build_case(name)
    state = build_model(y).fit(alpha, safeguards=False).fitted.state
    problem = state.problem
    unit = np.exp(-alpha * state.problem.log_unit)
    points = state.point + 0.01 * np.random.default_rng(0).standard_normal((3, len(state.point)))
    actual = (
        unit * problem.likelihood.build_objective().compute_values(points)
        + problem.likelihood.row_count * (unit - 1) / alpha
    )
    assert_allclose(
        actual,
        [compute_published_objective(name, y, params, alpha) for params in problem.coordinates.to_user(points)],
        1e-7,
    )


@pytest.mark.parametrize("name", ["garch", "poisson"])
def test_filtered_recursion_gradients_match_finite_differences(name):
    y, build_model = build_case(name)
    y[::20] += np.ceil(CASES[name][2] * np.linspace(2, 9, 30))  # through every branch of the filter
    problem = build_model(y).fit().fitted.state.problem
    objective = problem.likelihood.build_objective()
    point = problem.initial_point + 0.05
    steps = 1e-6 * np.eye(len(problem.initial_point))
    differences = (objective.compute_values(point + steps) - objective.compute_values(point - steps)) / 2e-6
    assert_allclose(objective.compute_gradients([point])[1][0], differences, 1e-5, 1e-6)


def test_least_squares_equals_autoreg():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.standard_normal((305, 2)), columns=["u", "v"])
    y = simulate_autoregression(rng, 300, [0.5, 0.3]) + X["u"][:300]
    actual = rdpd.AR(y, 2, X=X[:300]).fit(0)
    reference = AutoReg(y, 2, exog=X[:300]).fit()
    assert actual.names == ["Intercept", "lag1", "lag2", "u", "v", "scale"]
    assert_allclose(actual.params, [*reference.params, reference.sigma2**0.5], 1e-8)
    assert_allclose(actual.predict(), reference.fittedvalues, 1e-8)
    forecast = actual.forecast(5, X=X[300:][["v", "u"]])
    expected = reference.get_prediction(300, 304, exog_oos=X[300:])
    assert_allclose(forecast["mean"], expected.predicted_mean, 1e-8)
    assert_allclose(forecast[["lower", "upper"]], expected.conf_int(), atol=0.12)  # 4 Monte Carlo sds


def test_maximum_likelihood_equals_arch():
    y = simulate_garch(np.random.default_rng(0), 2000)
    actual = rdpd.GARCH(y).fit(0)
    reference = arch_model(y).fit(disp="off", tol=1e-12)
    assert_allclose(actual.params, reference.params, atol=2e-5)
    assert_allclose(actual.se, reference.std_err, 0.3)  # arch uses the observed information, and rdpd the expected
    assert_allclose(actual.forecast(8)["volatility"] ** 2, reference.forecast(horizon=8).variance.iloc[-1], 1e-3)


@parametrize_cases
def test_intervals_cover_and_outliers_barely_increase_the_error(name):
    simulate, build_model, sd, truth = CASES[name]
    rng = np.random.default_rng(1)
    covered = []
    clean = []
    contaminated = []
    for _ in range(30):
        y = simulate(rng, 1000)
        lower, upper = build_model(y).sample(draws=400, rng=rng, threads=1).interval().T
        covered.append((lower < truth) & (truth < upper))
        clean.append(build_model(y).fit().params - truth)
        contaminated.append(
            build_model(add_outliers(rng, y, sd * (y.mean() if name == "gbm" else 1))[0]).fit().params - truth
        )
    assert (np.mean(covered, 0) > 0.95 - 4 * 0.04).all()
    assert (np.square(contaminated).mean(0) < 1.6**2 * np.square(clean).mean(0)).all()


@pytest.mark.parametrize("name", ["weak", "garch", "poisson"])
@pytest.mark.filterwarnings("ignore::rdpd.RdpdWarning")
def test_fit_without_safeguards_is_biased_by_additive_outliers(name):
    y, build_model = build_case(name, length=3000)
    clean = build_model(y).fit()
    contaminated = build_model(add_outliers(np.random.default_rng(0), y, CASES[name][2])[0])
    assert (np.abs(contaminated.fit(safeguards=False).params - clean.params) / clean.se).max() > 4
    assert (np.abs(contaminated.fit().params - clean.params) / clean.se).max() < 2


@parametrize_cases
def test_outliers_are_flagged_on_the_series_index(name):
    y, build_model = build_case(name)
    y[[0, 200, 400, 401]] += [500, 500, 500, 5000]
    series = pd.Series(y, pd.date_range("2020-01-01", periods=len(y)))
    estimate = build_model(series).fit()
    flagged = series[estimate.outliers(1e-5)]
    assert flagged.index.equals(series.index[[0, 200, 400, 401]])
    assert estimate.weights.index.equals(series.index)
    assert estimate.weights[flagged.index].max() < 1e-6 < 0.6 < estimate.weights.median()


@parametrize_cases
def test_final_outlier_is_forecast_as_a_missing_value(name):
    y, build_model = build_case(name)
    before = build_model(y[:-1]).sample(rng=0).forecast(4).iloc[1:]
    y[-1] += 1e4
    after = build_model(y).sample(rng=0).forecast(3)
    width = (before["upper"] - before["lower"]).mean()
    assert_allclose(after, before, atol=0.1 * width)


def test_forecast_follows_a_level_shift():
    walk = np.random.default_rng(0).standard_normal(500).cumsum()
    for first in 490, 498:
        y = walk + 50 * (np.arange(500) >= first)
        assert abs(rdpd.AR(y, 2).fit().forecast()["mean"].item() - y[-1]) < 3
    y = simulate_counts(np.random.default_rng(0), 500, 5, 0.7, 0.25)
    y[-12:] += 300
    assert rdpd.PoissonAR(y).fit().forecast()["mean"].item() > 0.8 * y[-5:].mean()


@pytest.mark.parametrize(("slope", "is_skewed"), [(1.005, False), (1.0, False), (0.6, True)])
def test_safeguard_preserves_standard_errors_under_trend_and_skew(slope, is_skewed):
    rng = np.random.default_rng(0)
    errors = rng.lognormal(size=1000) if is_skewed else 0.3 + rng.standard_normal(1000)
    model = rdpd.AR(signal.lfilter([1], [1, -slope], errors))
    assert_allclose(model.fit().se[:2], model.fit(safeguards=False).se[:2], 0.2)


@pytest.mark.filterwarnings("ignore:.*normal approximation")
@pytest.mark.parametrize("options", [{}, {"method": "laplace"}, {"calibrate": False, "prior": {"omega": stats.norm()}}])
@pytest.mark.parametrize("is_poisson", [False, True])
def test_every_draw_of_a_recursion_is_stationary(is_poisson, options):
    rng = np.random.default_rng(3)
    model = (
        rdpd.PoissonAR(simulate_counts(rng, 300, 1, 0.98, 0))
        if is_poisson
        else rdpd.GARCH(simulate_garch(rng, 600, 0.01, 0.2, 0.81))
    )
    omega, a, b = model.sample(0, draws=1000, rng=0, **options).draws.T[-3:]
    assert omega.min() > 0
    assert min(a.min(), b.min()) >= 0
    assert 0.995 < (a + b).max() < 1
    assert model.fit().interval()[-3:].min() >= 0


def test_priors_apply_to_the_user_parameters():
    y, build_model = build_case("garch")
    prior = stats.beta(300, 1700)
    fit = build_model(y).fit()
    precisions = np.array([prior.var(), fit.se[2] ** 2]) ** -1
    expected = np.average([prior.mean(), fit.params[2]], weights=precisions), precisions.sum() ** -0.5
    draws = build_model(y).sample(prior={"arch": prior}, draws=1000, rng=0)["arch"]
    assert_allclose([draws.mean(), draws.std()], expected, atol=0.2 * prior.std())
    walk = rdpd.AR(y.cumsum() + 0.2 * np.arange(600))
    assert walk.sample(prior={"lag1": stats.uniform(-1, 2)}, rng=0)["lag1"].max() < 1 < walk.sample(rng=0)["lag1"].max()


def test_posterior_concentrates_at_an_active_bound():
    model = rdpd.PoissonAR(10 * simulate_counts(np.random.default_rng(1), 1000, 2, 0.7, 0))
    estimate = model.fit()
    posterior = model.sample(draws=1000, rng=0)
    assert estimate.params[2] == 0
    assert (np.abs(posterior.median() - estimate.params) < 1.5 * estimate.se).all()


def test_reversion_is_positive_in_every_draw():
    x = simulate_cir(np.random.default_rng(0), 25)
    assert rdpd.Diffusion(x, DT, "cir").sample(rng=0).draws.min() > 0
    with pytest.warns(rdpd.DataWarning, match="no reversion"):
        posterior = rdpd.Diffusion(np.exp(np.arange(600) / 100) + simulate_gbm(np.random.default_rng(0)), DT).sample(
            rng=0
        )
    assert posterior["speed"].min() > 0


def test_uneven_euler_steps_are_weighted_least_squares():
    rng = np.random.default_rng(0)
    x = simulate_cir(rng)
    dt = rng.uniform(0.05, 0.15, 599)
    noise = np.sqrt(x[:-1] * dt)
    (constant, speed), squares, *_ = np.linalg.lstsq(np.c_[dt / noise, -x[:-1] * dt / noise], np.diff(x) / noise)
    estimate = rdpd.Diffusion(pd.Series(x, np.r_[0, dt.cumsum()]), dt, "cir").fit(0, safeguards=False)
    assert_allclose(estimate.params, [speed, constant / speed, (squares[0] / 599) ** 0.5], 1e-7)
    assert_allclose(estimate.forecast(dt=0.2)["mean"], x[-1] + 0.2 * (constant - speed * x[-1]), 1e-7)
    with pytest.raises(TypeError, match="needs dt="):
        estimate.forecast()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_estimates_are_equivariant_to_units_and_origin(unit):
    rng = np.random.default_rng(0)
    y = simulate_garch(rng)
    x = simulate_autoregression(rng)
    for original, transformed, factors, origin in [
        (rdpd.GARCH(y), rdpd.GARCH(unit * (y + 1e4)), [unit, unit**2, 1, 1], [1e4, 0, 0, 0]),
        (rdpd.Diffusion(x, 1), rdpd.Diffusion(unit * (x + 1e4), unit), [1 / unit, unit, unit**0.5], [0, 1e4, 0]),
    ]:
        assert_allclose(transformed.fit().params / factors - origin, original.fit().params, atol=1e-5)
        assert_allclose(transformed.fit().se / factors, original.fit().se, 1e-4)


def test_ties_do_not_collapse_a_variance():
    rng = np.random.default_rng(0)
    y = simulate_garch(rng, 2000) * (rng.random(2000) < 0.6)
    with pytest.warns(rdpd.DataWarning, match="ties"):
        forecast = rdpd.GARCH(y).fit().forecast(200)
    assert y.std() < forecast["volatility"].iloc[-1] < 1.1 * y[y != 0].std()


@parametrize_cases
@pytest.mark.parametrize("alpha", [0, 0.5])
def test_new_values_are_predicted_one_step_ahead(name, alpha):
    y, build_model = build_case(name)
    estimate = build_model(y[:500]).fit(alpha, safeguards=bool(alpha) or name not in ("ou", "cir", "gbm"))
    predicted = estimate.predict(**{estimate.model.data.series.label: y[500:]})
    assert_allclose(predicted[0], estimate.forecast()["mean"], 1e-9)
    if not alpha:
        assert_allclose(predicted, (get_conditionals(name, y, estimate.params)[1].mean() + np.zeros(1))[-100:], 1e-6)


def test_posterior_predicts_a_long_recursion_in_chunks():
    y, build_model = build_case("poisson", length=1000)
    posterior = build_model(y).sample(0, draws=1000, rng=0)
    assert_allclose(
        posterior.predict(),
        np.mean([run_recursion(y, *params, y)[:-1] for params in posterior.draws.reshape(-1, 3)], 0),
    )


def test_count_forecasts_start_from_the_poisson_quantiles():
    y, build_model = build_case("poisson")
    estimate = build_model(y).fit(0)
    omega, a, b = estimate.params
    forecast = estimate.forecast(100, 0.8)
    first = run_recursion(y, omega, a, b, y)[-1]
    assert_allclose(forecast.iloc[0], [first, *stats.poisson(first).interval(0.8)])
    assert_allclose(forecast["mean"].iloc[-1], omega / (1 - a - b))


@pytest.mark.parametrize("family", ["t", "laplace", "gumbel_r"])
def test_other_families_forecast_their_own_quantiles(family):
    y = simulate_autoregression(np.random.default_rng(0))
    estimate = rdpd.AR(y, family=family).fit()
    intercept, slope, *shapes, scale = estimate.params
    expected = getattr(stats, family)(*shapes, intercept + slope * y[-1], scale)
    assert_allclose(estimate.forecast(level=0.8).iloc[0], [expected.mean(), *expected.interval(0.8)], atol=0.08)


@parametrize_cases
def test_results_pickle_and_are_independent_of_thread_count(name):
    y, build_model = build_case(name)
    posterior = build_model(y).sample(rng=0, threads=1)
    assert_array_equal(build_model(y).sample(rng=0, threads=3).draws, posterior.draws)
    assert pickle.loads(pickle.dumps(posterior)).forecast(2).equals(posterior.forecast(2))


@parametrize_cases
def test_outlier_does_not_bias_the_next_prediction(name):
    y, build_model = build_case(name)
    contaminated = y.copy()
    estimate = build_model(y[:500]).fit()
    contaminated[550] += 1e4
    label = "x" if name in ("ou", "cir", "gbm") else "y"
    predicted, clean = (estimate.predict(**{label: each[500:]}) for each in (contaminated, y))
    assert np.abs(predicted - clean).max() < 4 * np.diff(y).std()
    assert_allclose(predicted[:51], clean[:51])
    assert np.abs(build_model(contaminated).fit().predict()).max() < 2 * np.abs(y).max()


def test_prediction_follows_a_level_shift_only_after_confirmation():
    y = np.random.default_rng(0).standard_normal(500).cumsum() + 50 * (np.arange(500) >= 450)
    errors = y[450:] - rdpd.AR(y[:400], 3).fit().predict(y=y[400:])[50:]
    assert_allclose(errors[:2], 50, atol=5)
    assert np.abs(errors[2:]).max() < 8


@pytest.mark.parametrize("lags", [[0.97], [1.3, -0.32]])
def test_explosive_draws_do_not_dominate_a_long_forecast(lags):
    y = simulate_autoregression(np.random.default_rng(5), 60, lags)
    posterior = rdpd.AR(y, len(lags)).sample(draws=1000, rng=0)
    intercepts, *slopes, _ = posterior.draws.reshape(1000, -1).T
    assert np.mean(np.sum(slopes, 0) > 1.01) > 0.005
    forecast = posterior.forecast(600)
    assert_allclose(forecast["mean"].iloc[0], np.mean(intercepts + y[: -len(lags) - 1 : -1] @ slopes))
    assert np.abs(forecast - y[-1]).to_numpy().max() < 600 * np.diff(y).std()


def test_exponential_growth_is_forecast_until_it_overflows():
    y = signal.lfilter([1], [1, -1.05], 1 + np.random.default_rng(0).standard_normal(200))
    assert_allclose(rdpd.AR(y).sample(rng=0).forecast(50).iloc[-1], y[-1] * 1.05**50, 1e-2)
    with pytest.raises(ValueError, match="overflows or is undefined at step"):
        rdpd.AR(10.0 ** np.arange(12) + y[:12]).fit(0).forecast(400)


@pytest.mark.parametrize("is_poisson", [False, True])
@pytest.mark.parametrize("length", [100, 1000])
def test_white_noise_is_forecast_as_white_noise(is_poisson, length):
    methods = []
    for rng in map(np.random.default_rng, range(8)):
        y = rng.poisson(5, length) if is_poisson else rng.standard_normal(length)
        posterior = (rdpd.PoissonAR if is_poisson else rdpd.GARCH)(y).sample(draws=1000, rng=rng)
        level, truth, sd = ("mean", 5, 5**0.5) if is_poisson else ("volatility", 1, 0.5**0.5)
        methods.append(posterior.method)
        assert abs(posterior.forecast(10)[level].iloc[-1] - truth) < 5 * sd / length**0.5
        assert np.diff(posterior.interval()[-1]) > 0.5
    assert methods.count("importance") >= 7  # about 1 short series in 15 falls back on NUTS


def test_the_posterior_of_white_noise_is_the_likelihood_on_its_box():
    """The reference is Monte Carlo integration. At alpha = 0, Poisson counts need almost no calibration."""
    rng = np.random.default_rng(1)
    y = rng.poisson(5, 200).astype(float)
    fraction = rng.random(400_000)
    gap = np.exp(rng.uniform(np.log(0.005), np.log(1.005), 400_000))
    omega = y.mean() * (gap * np.exp(rng.uniform(-0.8, 0.8, len(gap))) - 0.005)
    omega, a, b = np.array([omega, fraction * (1.005 - gap), (1 - fraction) * (1.005 - gap)])[:, omega > 0]
    means = omega + (a + b) * np.average(y[:75], weights=0.94 ** np.arange(75))
    log_likelihoods = 0
    for count in y:
        log_likelihoods = log_likelihoods + count * np.log(means) - means
        means = omega + a * count + b * means
    expected = np.average([omega, a, b], 1, np.exp(log_likelihoods - log_likelihoods.max()))
    posterior = rdpd.PoissonAR(y).sample(0, rng=0)
    assert (np.abs(posterior.mean() - expected) < 0.2 * posterior.std()).all()
    assert abs(rdpd.PoissonAR(y).sample(prior={"lag_mean": stats.beta(50, 50)}, rng=0).mean()[2] - 0.5) < 0.03


def test_an_estimate_of_white_noise_gives_one_warning():
    y = np.tile([4, 7, 3, 6], 50) + np.random.default_rng(0).poisson(1, 200)
    with pytest.warns(rdpd.DataWarning, match="no dependence") as caught:
        estimate = rdpd.PoissonAR(y).fit(0)
    assert len(caught) == 1
    assert_allclose(estimate.forecast()["mean"], y.mean(), 0.05)


def test_ties_from_rounding_are_not_downweighted():
    y = np.rint(1.2 * simulate_garch(np.random.default_rng(0), 5000, 0.1, 0.1, 0.8))
    assert np.mean(y == 0) > 0.3
    assert_allclose(rdpd.GARCH(y).fit().forecast(100)["volatility"].iloc[-1], y.std(), 0.08)


@parametrize_cases
@pytest.mark.parametrize("time", [0, 300, -1])
def test_one_extreme_value_has_bounded_influence(name, time):
    y, build_model = build_case(name, length=1000)
    clean = build_model(y).fit()
    y[time] = 1e15 if name == "poisson" else 1e300
    contaminated = build_model(y).fit()
    assert (np.abs(contaminated.params - clean.params) < 0.3 * clean.se).all()
    assert_allclose(contaminated.se, clean.se, 0.04)
    assert np.isfinite(contaminated.forecast(2).to_numpy()).all()
