"""The posterior mass outside a ball, and its rate of decrease with the sample size."""

import pickle

import joblib
import numpy as np
import pytest
from scipy import stats

import rdpd
from rdpd.misspec import concentration, mass_outside, project

UNIT_SCALE = {"scale": 1}


def simulate_misspecified_regression(n, rng):
    x = (np.arange(n) + 0.5) / n
    return rdpd.Regression(x, x**2 + 0.3 * rng.normal(size=n))


@pytest.mark.parametrize(("alpha", "distance"), [(0, "params"), (0.5, "params"), (0, "weighted_l1"), (0, "l1")])
def test_exact_and_sampled_masses_agree(alpha, distance):
    projection = project(stats.gamma(2), "expon", alpha=alpha)
    y = np.random.default_rng(0).gamma(2, size=40)
    radius = 0.3 if distance == "params" else 0.08
    options = {"prior": {"scale": stats.gamma(4)}, "distance": distance}
    exact = mass_outside(projection, y, radius, **options)
    if alpha:
        scale = np.linspace(0.01, 30, 30_000)
        q = rdpd.alpha_loglik(y[:, None], stats.expon(scale=scale), alpha).sum(0)
        density = stats.gamma.pdf(scale, 4) * np.exp(q - q.max())
        sampled = density[np.abs(scale - projection.params) > radius].sum() / density.sum()
    else:
        sampled = mass_outside(projection, y, radius, **options, method="quadrature", rng=0)
    assert 0.1 < exact < 0.9
    assert sampled == pytest.approx(exact, abs=1e-3 if alpha else 4 * 0.5 / np.sqrt(1000))


def test_rate_equals_excess_kl_at_ball_boundary():
    projection = project(stats.norm(0, 2), "norm", UNIT_SCALE)
    study = concentration(projection, 0.5, [500, 2000, 8000], replications=15, rng=1)
    # The nearer boundary of the ball dominates, which reduces the rate by about 0.67 sd × radius / √n.
    assert study.rate == pytest.approx(projection.excess_kl(stats.norm(0.5, 1)) - 0.006, abs=4 * study.rate_se)
    assert study.log_masses[-1].max() < -745  # the mass underflows in double precision
    assert repr(pickle.loads(pickle.dumps(study))) == repr(study)
    assert pickle.loads(pickle.dumps(projection)).kl == projection.kl


def test_two_parameter_posterior_concentrates():
    study = concentration(project(stats.gamma(4), "norm"), 0.5, [20, 80, 200], replications=9, rng=0, draws=1000)
    assert (np.diff(study.summary()["distance"]) < 0).all()
    assert study.rate > 0


def test_mixture_posterior_converges_to_projection():
    projection = project(stats.norm(0, 2), "mixture", bounds=(-1, 1))
    study = concentration(projection, 0.1, [20, 200, 2000], replications=3, rng=0, draws=800, thin=1)
    distances = study.summary()["distance"].to_numpy()
    assert (distances[1:] < 0.6 * distances[:-1]).all()


def test_default_center_is_estimated_from_pilot_sample():
    study = concentration(
        simulate_misspecified_regression, 0.2, [30, 100, 200], replications=9, rng=0, alpha=0, draws=1000
    )
    assert [study.centre["Intercept"], study.centre["x0"]] == pytest.approx([-1 / 6, 1], abs=0.01)
    assert study.rate > 0


def test_prediction_distance_at_zero_equals_intercept_distance():
    prediction_distances, intercept_distances = (
        concentration(
            simulate_misspecified_regression, 0.1, [40, 80], replications=2, rng=0, draws=1000, **options
        ).distances
        for options in ({"at": [0.0], "centre": [-0.2]}, {"centre": {"Intercept": -0.2}})
    )
    assert prediction_distances == pytest.approx(intercept_distances)


def test_results_do_not_depend_on_n_jobs():
    def compute_distances(n_jobs):
        options = {"replications": 4, "centre": {"x0": 1}, "rng": 3, "draws": 400}
        return concentration(simulate_misspecified_regression, 0.1, [40, 80], n_jobs=n_jobs, **options).distances

    with joblib.parallel_config("threading"):
        assert np.array_equal(compute_distances(1), compute_distances(3))


def test_plot_marks_sizes_with_no_mass():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    log_masses = np.array([[-1.0, -2, -3], [-3, -4, -5], [-np.inf] * 3])
    study = rdpd.misspec.Concentration(np.array([10, 20, 30]), 0.5, log_masses, np.ones((3, 3)))
    ax = figure.subplots()
    assert study.rate == pytest.approx(0.2)
    assert study.plot(ax, "$a_b$") is ax
    assert ax.lines[0].get_ydata() == pytest.approx(np.array([-2, -4]) / np.log(10))
    assert ax.lines[2].get_xdata().tolist() == [30]
