"""The estimates, predictions, outlier flags and argument checks of `Mixture`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import rdpd
from rdpd._utils.optional import import_optional

SMALL_SAMPLE = np.array([-2.1, -1.4, 0.0, 0.3, 1.6, 2.9])
TRUE_MASSES = [0.4, 0.6]
TRUE_ATOMS = [-2.0, 2.0]


def simulate_two_groups(row_count):
    rng = np.random.default_rng(row_count)
    return rng.normal(rng.choice(TRUE_ATOMS, row_count, p=TRUE_MASSES))


@pytest.mark.parametrize(("family", "fixed"), [("norm", {}), ("t", {"df": 4}), ("laplace", {}), ("skewnorm", {"a": 2})])
@pytest.mark.parametrize("row_count", [200, 5000])
def test_no_atom_increases_maximum_likelihood(family, fixed, row_count):
    y = simulate_two_groups(row_count)
    fit = rdpd.Mixture(y, family, fixed, scale=1).fit()
    component = getattr(stats, family)(**fixed)
    density = component.pdf(y[:, None] - fit.atoms) @ fit.masses
    assert fit.loglik == pytest.approx(np.log(density).sum())
    assert (component.pdf(y - np.linspace(-6, 6, 301)[:, None]) / density).mean(1).max() < 1 + 1e-4


def test_band_covers_true_density_and_results_keep_index():
    y = pd.Series(simulate_two_groups(400), np.arange(400) * 2)
    posterior = rdpd.Mixture(y, scale=1).sample(rng=0)
    z = np.linspace(-4, 4, 17)
    predictive = posterior.predictive()
    truth = stats.norm.pdf(z[:, None], TRUE_ATOMS) @ TRUE_MASSES
    lower, upper = predictive.band(z, 0.99, simultaneous=True).T
    assert ((lower < truth) & (truth < upper)).all()
    assert (np.diff(predictive.band(z, 0.99))[:, 0] < upper - lower).all()
    assert predictive.cdf(posterior.predict_interval().iloc[0]) == pytest.approx([0.025, 0.975])
    assert posterior.outliers().index.equals(y.index)
    assert repr(pickle.loads(pickle.dumps(posterior))) == repr(posterior)
    assert posterior.update([0.5], rng=0).model.rows == 401


def test_results_do_not_depend_on_threads_row_order_or_units():
    y = simulate_two_groups(100)
    draws = rdpd.Mixture(y, scale=1).sample(rng=1, threads=1).draws
    assert np.array_equal(draws, rdpd.Mixture(y[::-1].tolist(), scale=1).sample(rng=1, threads=3).draws)
    assert rdpd.Mixture(1e-9 * y).fit().locations() * 1e9 == pytest.approx(rdpd.Mixture(y).fit().locations(), abs=1e-3)


def test_cross_validated_scale_does_not_overfit_noise():
    assert rdpd.Mixture(np.random.default_rng(0).normal(size=200)).fit().scale > 0.7


def test_small_samples_resolve_separated_groups():
    # A single normal would have an sd of 2.2.
    samples = [rng.normal(rng.choice(TRUE_ATOMS, 50)) for rng in map(np.random.default_rng, range(100, 108))]
    assert max(rdpd.Mixture(y).fit().scale for y in samples) < 1.6


def test_tabulated_family_matches_equivalent_compiled_family():
    y = simulate_two_groups(40)
    tabulated = rdpd.Mixture(y, "gennorm", {"beta": 2}, scale=np.sqrt(2))
    compiled = rdpd.Mixture(y, scale=1)
    assert not tabulated.family.is_compiled
    assert tabulated.fit().loglik == pytest.approx(compiled.fit().loglik, abs=1e-6)
    first, second = (model.sample(draws=400, thin=1, rng=0) for model in (tabulated, compiled))
    assert first.mean() == pytest.approx(second.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "fixed"),
    [("hypsecant", {}), ("gennorm", {"beta": 0.7}), ("loggamma", {"c": 2}), ("nct", {"df": 3, "nc": 1})],
)
def test_tabulated_density_matches_scipy(family, fixed):
    component = rdpd.Mixture(SMALL_SAMPLE, family, fixed).component
    rng = np.random.default_rng(0)
    for z in [*rng.normal(0, 2, (30, 5)), np.array([0.0, 1e-4]), np.array([-40.0, 5])]:
        actual = component.build_kernel().compute_log_density_table(z, np.zeros(1), 1.0)[0]
        assert actual == pytest.approx(getattr(stats, family).logpdf(z, **fixed), rel=1e-7, abs=1e-8)


def test_rounding_does_not_bias_scale():
    assert rdpd.Mixture(np.random.default_rng(0).normal(size=10_000).round()).fit().scale == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rdpd.Mixture(SMALL_SAMPLE, "poisson"), "location"),
        (lambda: rdpd.Mixture(SMALL_SAMPLE, "t"), "df"),
        (lambda: rdpd.Mixture([1, np.nan]), "Missing"),
        (lambda: rdpd.Mixture([3, 3]).fit(), "Give scale="),
        (lambda: rdpd.Mixture(SMALL_SAMPLE).fit(0.5), "alpha must be 0"),
        (lambda: rdpd.Mixture(SMALL_SAMPLE).sample(draws=10**12), "draws"),
        (lambda: rdpd.Mixture(simulate_two_groups(5000), scale=1e-6).sample(), "limited to 1,000"),
        (lambda: import_optional("no_such_plotter.pyplot", "plot"), r'pip install "\.\[plot\]"'),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(call, message):
    with pytest.raises((ValueError, ImportError), match=message):
        call()


@pytest.mark.parametrize("scale", [1, None])
@pytest.mark.parametrize("outliers", [[18], [0], [50, 100, -1e9]], ids=["in a tail", "between groups", "several"])
def test_isolated_outlier_is_flagged_despite_its_own_component(outliers, scale, rng):
    model = rdpd.Mixture(np.append(outliers, rng.normal(rng.choice([-10, 10], 60))), scale=scale)
    for result in model.fit(), model.sample(draws=200, rng=0):
        assert np.flatnonzero(result.outliers()).tolist() == list(range(len(outliers)))


def test_clean_rows_are_flagged_at_specified_rate():
    model = rdpd.Mixture(simulate_two_groups(4000), scale=1)
    for result in model.fit(), model.sample(draws=200, rng=0):
        for rate in 0.01, 0.2:
            assert result.outliers(rate).mean() == pytest.approx(rate, abs=3 * np.sqrt(rate / 4000))


def test_plot_label_is_not_parsed_as_math():
    ax = rdpd.Mixture(pd.Series(SMALL_SAMPLE, name="$a_b$"), scale=1).fit().plot(Figure().subplots())
    assert (ax.get_xlabel(), ax.xaxis.label.get_parse_math()) == ("$a_b$", False)


def test_parametric_operations_raise_type_error(rng):
    y = rng.normal(size=50)
    model = rdpd.Mixture(y, scale=1)
    with pytest.raises(TypeError, match="parametric"):
        model.sample(rng=0).wald_test("mean")
    with pytest.raises(TypeError, match="0 is a mixture"):
        rdpd.compare([model, rdpd.IID(y)])


def test_update_keeps_settings_index_and_dropped_count():
    y = pd.Series([*SMALL_SAMPLE, np.nan], name="dose")
    model = rdpd.Mixture(y, "t", {"df": 4}, bounds=(-2, 2), scale=1, missing="drop")
    posterior = model.sample(prior={"concentration": 1}, draws=400, thin=5, rng=0)
    appended = pd.Series([0.5, np.nan], [7, 8])
    updated = posterior.update(appended, rng=1)
    expected_model = rdpd.Mixture(pd.concat([y, appended]), "t", {"df": 4}, bounds=(-2, 2), scale=1, missing="drop")
    assert np.array_equal(
        updated.draws, expected_model.sample(prior={"concentration": 1}, draws=400, thin=5, rng=1).draws
    )
    assert updated.model.index.equals(expected_model.index)
    assert (updated.model.dropped, updated.model.name) == (2, "dose")


@pytest.mark.parametrize("call", [lambda fit: fit.se, lambda fit: fit.cov, lambda fit: fit.interval()])
def test_estimate_has_no_standard_errors(call):
    with pytest.raises(TypeError, match="no standard errors"):
        call(rdpd.Mixture(SMALL_SAMPLE, scale=1).fit())
