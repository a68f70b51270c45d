"""Ghosh and Basu's posterior (`calibrate=False`): each sampler is compared with quadrature and conjugate results."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import rdpd

pytestmark = pytest.mark.filterwarnings("ignore::rdpd.CalibrationWarning")
parametrize_methods = pytest.mark.parametrize("method", ["auto", "importance", "mcmc", "quadrature"])

X = np.array([-1.6, -1.1, -0.9, -0.5, -0.2, 0.1, 0.4, 0.6, 0.9, 1.3, 1.7, 2.2]) + 1
NOISE = np.array([0.3, -1.2, 0.8, 0.1, -0.6, 1.5, -0.2, 9.0, -0.9, 0.5, -1.4, 0.7])
Y = 1 + 2 * X + NOISE
BIMODAL_SAMPLE = np.r_[NOISE.clip(max=1), 30 + NOISE[1:].clip(max=1)]
SCALE_PRIOR = stats.invgamma(3, scale=2)


def sum_q(y, means, scale, alpha):
    powers = sum(np.exp(-0.5 * alpha * ((value - mean) / scale) ** 2) for value, mean in zip(y, means))
    return (2 * np.pi * scale**2) ** (-alpha / 2) * (powers / alpha - len(y) * (1 + alpha) ** -1.5) - len(y) / alpha


def build_sinh_grid(center, width, half_range, point_count):
    """Return a grid over `center` +/- `half_range` that is densest within `width` of `center`."""
    return center + width * np.sinh(np.linspace(-1, 1, point_count) * np.arcsinh(half_range / width))


# Each case holds a model factory, alpha, the priors, the sum of q as a function, and the grid's edges.
CASES = {
    "flat tails": (
        lambda: rdpd.IID(NOISE, fixed={"scale": 1}),
        1.0,
        {"loc": stats.uniform(-20, 100)},
        lambda loc: sum_q(NOISE, [loc] * 12, 1, 1),
        [np.linspace(-20, 80, 20_001)],
    ),
    "two modes": (
        lambda: rdpd.IID(BIMODAL_SAMPLE, fixed={"scale": 1}),
        0.5,
        {"loc": stats.cauchy(10, 20)},
        lambda loc: sum_q(BIMODAL_SAMPLE, [loc] * 23, 1, 0.5),
        [build_sinh_grid(15, 20, 1e6, 40_001)],
    ),
    "large units": (
        lambda: rdpd.IID(40 * NOISE),
        0.5,
        {"loc": stats.norm(0, 300), "scale": stats.uniform(10, 190)},
        lambda loc, scale: sum_q(40 * NOISE, [loc] * 12, scale, 0.5),
        [build_sinh_grid(0, 50, 1800, 801), np.linspace(10, 200, 401)],
    ),
    "correlated coefficients": (
        lambda: rdpd.Regression(X, Y, fixed={"scale": 1}),
        0.8,
        {"Intercept": stats.norm(0, 20), "x0": stats.uniform(-15, 30)},
        lambda intercept, slope: sum_q(Y, [intercept + slope * x for x in X], 1, 0.8),
        [build_sinh_grid(1, 3, 110, 801), np.linspace(-15, 15, 801)],
    ),
    "three parameters": (
        lambda: rdpd.Regression(X, Y),
        0.7,
        {"Intercept": stats.norm(0, 10), "x0": stats.logistic(0, 6), "scale": SCALE_PRIOR},
        lambda intercept, slope, scale: sum_q(Y, [intercept + slope * x for x in X], scale, 0.7),
        [build_sinh_grid(1, 1, 55, 151), build_sinh_grid(2, 0.7, 80, 151), np.geomspace(0.05, 300, 101)],
    ),
}


@functools.cache
def compute_reference_posterior(case):
    """Return each parameter's posterior CDF at the grid edges of `case`, and the log of the posterior's integral."""
    _, _, prior, objective, edges = CASES[case]
    midpoints = np.meshgrid(*[(axis[1:] + axis[:-1]) / 2 for axis in edges], indexing="ij", sparse=True)
    masses = np.meshgrid(
        *[np.diff(marginal.cdf(axis)) for marginal, axis in zip(prior.values(), edges)], indexing="ij", sparse=True
    )
    mass = functools.reduce(np.multiply, masses, np.exp(objective(*midpoints)))
    marginals = [np.moveaxis(mass, index, 0).reshape(len(axis) - 1, -1).sum(1) for index, axis in enumerate(edges)]
    return [np.r_[0, marginal.cumsum()] / mass.sum() for marginal in marginals], np.log(mass.sum())


def compute_max_cdf_error(posterior, cdfs):
    """Return the maximum difference between the empirical CDFs of `posterior` and `cdfs`, in standard errors."""
    levels = np.array([0.03, 0.1, 0.3, 0.5, 0.7, 0.9, 0.97])
    max_error = 0
    for name, cdf, ess in zip(posterior.names, cdfs, posterior.ess()):
        fractions = (cdf(posterior[name].ravel())[:, None] < levels).mean(0)
        max_error = max(max_error, (np.abs(fractions - levels) / np.sqrt(levels * (1 - levels) / ess)).max())
    return max_error


def sample_case(case, method, prior=None):
    build_model, alpha, marginal_priors, _, edges = CASES[case]
    posterior = build_model().sample(
        alpha, prior=prior or marginal_priors, calibrate=False, method=method, draws=8000, rng=1
    )
    return posterior, [
        functools.partial(np.interp, xp=axis, fp=cdf) for axis, cdf in zip(edges, compute_reference_posterior(case)[0])
    ]


@parametrize_methods
@pytest.mark.parametrize("case", CASES)
def test_samplers_match_dense_quadrature(case, method):
    posterior, cdfs = sample_case(case, method)
    assert compute_max_cdf_error(posterior, cdfs) < 4
    if posterior.method != "mcmc":
        assert posterior.fitted.samples.log_integral == pytest.approx(compute_reference_posterior(case)[1], abs=0.04)


@pytest.mark.parametrize("case", ["flat tails", "three parameters"])
def test_cdf_error_detects_tail_mass_missed_by_laplace_approximation(case):
    with pytest.warns(rdpd.SamplingWarning, match="total variation"):
        assert compute_max_cdf_error(*sample_case(case, "laplace")) > 10


@parametrize_methods
def test_normal_mean_matches_conjugate_posterior(method):
    posterior = rdpd.IID(NOISE, fixed={"scale": 2}).sample(
        0, prior={"loc": stats.norm(3, 0.5)}, calibrate=False, method=method, rng=0
    )
    precision = 12 / 4 + 4
    assert compute_max_cdf_error(posterior, [stats.norm((NOISE.sum() / 4 + 12) / precision, precision**-0.5).cdf]) < 4
    assert_allclose(posterior.mode(), (NOISE.sum() / 4 + 12) / precision, rtol=1e-7)


@parametrize_methods
def test_regression_matches_exact_posterior_under_jeffreys_prior(method):
    posterior = rdpd.Regression(X, Y).sample(0, prior="jeffreys", calibrate=False, method=method, rng=0)
    design = np.c_[np.ones(12), X]
    estimate, (rss,), *_ = np.linalg.lstsq(design, Y)
    standard_errors = np.sqrt(rss / 10 * np.linalg.inv(design.T @ design).diagonal())
    cdfs = [stats.t(10, center, error).cdf for center, error in zip(estimate, standard_errors)]
    assert compute_max_cdf_error(posterior, [*cdfs, lambda scale: stats.chi2(10).sf(rss / scale**2)]) < 4


@parametrize_methods
@pytest.mark.parametrize(
    ("model", "prior", "expected"),
    [
        (rdpd.IID([3, 0, 5, 2], "poisson"), {"mu": stats.gamma(2, scale=0.5)}, stats.gamma(12, scale=1 / 6)),
        (rdpd.IID([1, 0, 0, 0, 0], "bernoulli"), "jeffreys", stats.beta(1.5, 4.5)),
        (rdpd.IID([7, 9], "binom", {"n": 10}), {"p": stats.beta(2, 3)}, stats.beta(18, 7)),
        (rdpd.IID([4, 1, 9], "geom"), "flat", stats.beta(4, 12)),
        (rdpd.IID([2e6, 5e6, 1e6], "expon"), {"scale": stats.invgamma(2, scale=1e6)}, stats.invgamma(5, scale=9e6)),
        (rdpd.IID([3, 0, 8], "nbinom", {"n": 2}), {"p": stats.beta(2, 2)}, stats.beta(8, 13)),
    ],
)
def test_other_families_match_conjugate_posterior(model, prior, expected, method):
    posterior = model.sample(0, prior=prior, calibrate=False, method=method, rng=0)
    assert compute_max_cdf_error(posterior, [expected.cdf]) < 4


def test_categorical_probabilities_are_dirichlet():
    posterior = rdpd.IID(list("aabbbbbccc"), "categorical").sample(0, prior="flat", calibrate=False, rng=0)
    assert compute_max_cdf_error(posterior, [stats.beta(6, 7).cdf, stats.beta(4, 9).cdf]) < 4


@pytest.mark.parametrize(
    "function",
    [
        lambda params: (
            stats.norm(0, 10).logpdf(params["Intercept"])
            + stats.norm(0, 10).logpdf(params[1])
            + SCALE_PRIOR.logpdf(params["scale"])
        ),
        lambda Intercept, x0, scale: -(Intercept**2 + x0**2) / 200 + SCALE_PRIOR.logpdf(scale),
    ],
)
def test_callable_prior_matches_equivalent_marginal_priors(function):
    model = rdpd.Regression(X, Y)
    marginal_priors = {"coef": stats.norm(0, 10), "scale": SCALE_PRIOR}
    expected, posterior = (
        model.sample(0.2, prior=prior, calibrate=False, draws=8000, rng=0) for prior in (marginal_priors, function)
    )
    cdfs = [stats.ecdf(expected[name].ravel()).cdf.evaluate for name in expected.names]
    assert compute_max_cdf_error(posterior, cdfs) < 5


@pytest.mark.parametrize(
    "prior",
    [
        stats.halfnorm(0, 2), stats.truncnorm(-1, 2, 3, 1), stats.t(4, 1, 2), stats.halfcauchy(0, 3),
        stats.lognorm(0.7, scale=2), stats.gamma(3, 0.5, 2), stats.expon(1, 2), stats.loguniform(0.5, 40),
        stats.laplace(2, 1), stats.beta(2, 3, 1, 9), stats.weibull_min(2, scale=3),
    ],
)  # fmt: skip
def test_each_prior_distribution_matches_grid_posterior(prior):
    posterior = rdpd.IID(NOISE, fixed={"loc": 0}).sample(0, prior={"scale": prior}, calibrate=False, rng=0)
    grid = np.linspace(1e-3, 40, 40_000)
    log_density = prior.logpdf(grid) + stats.norm(0, grid).logpdf(NOISE[:, None]).sum(0) - 12
    cdf = functools.partial(np.interp, xp=grid, fp=special.softmax(log_density).cumsum())
    assert compute_max_cdf_error(posterior, [cdf]) < 4
    assert posterior.fitted.samples.log_integral == pytest.approx(
        special.logsumexp(log_density) + np.log(1e-3 / prior.sf(0)), abs=2e-3
    )


@pytest.mark.parametrize(
    ("prior", "reason"), [("flat", "positive constant"), ({"scale": stats.halfcauchy(0, 5)}, "38% of the rows")]
)
def test_improper_posterior_raises(prior, reason):
    data = rdpd.datasets.stackloss()
    with pytest.raises(ValueError, match=f"improper.*{reason}"):
        rdpd.Regression(data.iloc[:, :3], data["stack_loss"]).sample(prior=prior, calibrate=False)


@pytest.mark.parametrize(("unit", "ratio"), [(1e-3, r"0\.2\d*"), (1e3, r"[\d.e+]+")])
def test_miscalibration_is_reported(unit, ratio, rng):
    with pytest.warns(rdpd.CalibrationWarning, match=f"about {ratio} times"):
        rdpd.IID(unit * rng.normal(size=100)).sample(calibrate=False, rng=0)


def test_sampler_finds_higher_mode_that_fits_leverage_points(rng):
    x = np.r_[rng.normal(size=950), rng.normal(8, 1, 50)]
    y = np.r_[rng.random(950) < special.expit(x[:950]), np.zeros(50)]
    intercepts, slopes = np.meshgrid(np.linspace(-1, 1, 101), np.linspace(-0.6, 2, 131))
    probabilities = special.expit(intercepts[..., None] + slopes[..., None] * x)
    power_integrals = probabilities**1.5 + (1 - probabilities) ** 1.5
    mass = special.softmax((2 * np.where(y, probabilities, 1 - probabilities) ** 0.5 - power_integrals / 1.5).sum(-1))
    model = rdpd.Regression(x, y, "bernoulli")
    prior = {"Intercept": stats.uniform(-1, 2), "x0": stats.uniform(-0.6, 2.6)}
    posterior = model.sample(prior=prior, calibrate=False, method="importance", rng=0)
    assert posterior.mean()[1] == pytest.approx((mass * slopes).sum(), abs=0.1 * posterior.std()[1])
