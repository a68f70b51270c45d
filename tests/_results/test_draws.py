"""Tests of posterior summaries, Bayes estimators and the marginal likelihood against conjugate results."""

import numpy as np
import pytest
from scipy import special, stats

import rdpd

pytestmark = pytest.mark.filterwarnings("ignore::rdpd.CalibrationWarning")

COUNTS = [0, 2, 1, 3, 0]
EXACT_POSTERIOR = stats.gamma(2 + sum(COUNTS), scale=1 / (1 + len(COUNTS)))


def sample_conjugate_posterior(seed=0, draws=20_000, **options):
    """Return a sample of the Poisson-gamma posterior whose closed form is `EXACT_POSTERIOR`."""
    prior = {"mu": stats.gamma(2)}
    return rdpd.IID(COUNTS, "poisson").sample(0, prior=prior, calibrate=False, draws=draws, rng=seed, **options)


def test_estimators_match_conjugate_posterior():
    posterior = sample_conjugate_posterior()
    tail_probabilities = np.linspace(1e-4, 0.0499, 2000)
    widths = EXACT_POSTERIOR.ppf(tail_probabilities + 0.95) - EXACT_POSTERIOR.ppf(tail_probabilities)
    hdi_lower_tail = tail_probabilities[widths.argmin()]
    for statistic, options, expected in [
        ("mean", {"of": "mu"}, EXACT_POSTERIOR.mean()),
        ("mean", {"of": lambda mu: np.exp(-mu)}, (6 / 7) ** 8),
        ("median", {"of": lambda params: params["mu"] ** 2}, EXACT_POSTERIOR.median() ** 2),
        ("std", {}, EXACT_POSTERIOR.std()),
        ("probability", {"event": lambda mu: mu > 2}, EXACT_POSTERIOR.sf(2)),
        ("interval", {"level": 0.9, "of": "mu"}, EXACT_POSTERIOR.interval(0.9)),
        ("interval", {"of": "mu", "kind": "hdi"}, EXACT_POSTERIOR.ppf([hdi_lower_tail, hdi_lower_tail + 0.95])),
    ]:
        mcse = posterior.mcse(statistic, **options)
        assert np.all(np.abs(getattr(posterior, statistic)(**options) - expected) < 4 * mcse), statistic
        assert np.all(mcse < 0.05 * EXACT_POSTERIOR.std())
    assert posterior.mode() == pytest.approx(7 / 6, rel=1e-4)
    assert posterior.mode(lambda mu: np.log(mu)) == pytest.approx(np.log(8 / 6), abs=0.05)


@pytest.mark.parametrize("method", ["quadrature", "mcmc"])
def test_mcse_matches_standard_deviation_across_seeds(method):
    posteriors = [sample_conjugate_posterior(seed, 1000, method=method) for seed in range(60)]
    for statistic in ("mean", "interval"):
        empirical_sd = np.std([getattr(posterior, statistic)() for posterior in posteriors], 0)
        mean_mcse = np.mean([posterior.mcse(statistic) for posterior in posteriors[:10]], 0)
        assert mean_mcse == pytest.approx(empirical_sd, rel=0.35)


def test_estimate_minimizes_custom_loss():
    posterior = sample_conjugate_posterior(draws=4000)
    mu = posterior["mu"].ravel()
    assert posterior.estimate(lambda x, action: (x - action) ** 2) == pytest.approx([mu.mean()], rel=1e-6)
    linex_estimate = posterior.estimate(lambda x, action: np.exp(2 * (action - x)) - 2 * (action - x), of="mu")
    assert linex_estimate == pytest.approx(-np.log(np.exp(-2 * mu).mean()) / 2, rel=1e-6)
    pinball_estimate = posterior.estimate(
        lambda x, action: np.maximum(9 * (x - action), action - x), of=lambda mu: 1e-9 * mu
    )
    assert pinball_estimate == pytest.approx(1e-9 * np.quantile(mu, 0.9), rel=2e-3)
    costs = {"stock": lambda mu: 1 + 0 * mu, "wait": lambda mu: mu}
    assert posterior.estimate(lambda mu, action: costs[action](mu), of="mu", actions=costs) == "stock"


def test_estimators_reject_invalid_arguments():
    posterior = sample_conjugate_posterior(draws=400)
    for call, message in [
        (lambda: posterior.mean("mew"), "Unknown parameter 'mew'"),
        (lambda: posterior.mean(lambda mu: mu.mean()), "a value for each"),
        (lambda: posterior.interval(kind="hpd"), "Unknown kind"),
        (lambda: posterior.estimate(lambda x, action: np.mean(x - action)), "a loss for each"),
        (lambda: posterior.probability(lambda mu: mu), "True or False"),
        (posterior.mass_table, "needs a discrete prior"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("method", ["quadrature", "importance", "mcmc", "laplace"])
def test_log_marginal_at_zero_alpha_matches_conjugate_result(method):
    expected = special.gammaln(8) - 8 * np.log(6) - special.gammaln(np.add(COUNTS, 1)).sum()
    assert sample_conjugate_posterior(draws=4000, method=method).log_marginal() == pytest.approx(expected, abs=0.03)


def test_categorical_intervals_are_within_unit_interval():
    intervals = rdpd.IID(["a"] * 40 + ["b"] * 2 + ["c"] * 20, "categorical").fit().interval()
    assert ((intervals > 0) & (intervals < 1)).all()
