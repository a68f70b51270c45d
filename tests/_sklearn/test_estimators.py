"""The scikit-learn estimators."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.datasets import load_iris
from sklearn.ensemble import AdaBoostClassifier, AdaBoostRegressor, BaggingClassifier, BaggingRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, QuantileRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks

import rdpd

ESTIMATOR_TYPES = [rdpd.DPDRegressor, rdpd.DPDClassifier, rdpd.BayesianQuantileRegressor]


# Many checks fit separated classes, exact lines or more columns than rows, for which rdpd warns.
@pytest.mark.filterwarnings("ignore::rdpd.RdpdWarning")
@parametrize_with_checks([estimator_type(draws=100, n_jobs=1) for estimator_type in ESTIMATOR_TYPES])
def test_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)


class RoundingRegressor(rdpd.DPDRegressor):
    """Rounds the response, since scikit-learn's checks have no tag for counts and pass fractions, which raise."""

    def fit(self, X, y, sample_weight=None):
        is_real = np.asarray(y).dtype.kind == "f"
        return super().fit(X, np.rint(np.asarray(y)) if is_real else y, sample_weight)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::rdpd.RdpdWarning")
@parametrize_with_checks(
    [
        rdpd.DPDClassifier(link="probit", draws=100),
        rdpd.DPDRegressor(family="gamma", draws=100),
        RoundingRegressor(family="poisson", draws=100),
    ]
)
def test_variant_with_other_tags_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("family", "expected"),
    [("norm", False), ("t", False), ("unknown", False), ("poisson", True), ("gamma", True), (stats.invgauss, True)],
)
def test_positive_only_tag_follows_support(family, expected):
    assert get_tags(rdpd.DPDRegressor(family=family)).target_tags.positive_only is expected


@pytest.mark.parametrize("link", [None, "logit", "probit", "cloglog"])
def test_multi_class_tag_agrees_with_fit(link, rng):
    estimator = rdpd.DPDClassifier(link=link, draws=100, random_state=0)
    X = rng.normal(size=(90, 1))
    if get_tags(estimator).classifier_tags.multi_class:
        assert len(estimator.fit(X, np.arange(90) % 3).classes_) == 3
    else:
        with pytest.raises(ValueError, match=f"Only binary classification is supported. With link='{link}'"):
            estimator.fit(X, np.arange(90) % 3)


@pytest.fixture
def contaminated_data(rng):
    """A linear regression whose first 40 of 400 rows are outliers."""
    X = pd.DataFrame(rng.normal(size=(400, 2)), columns=["km/h", "b"])
    y = 1 + X @ [2, -1] + rng.normal(0, 0.5, 400)
    y[:40] += 30
    return X, y


def test_outliers_are_downweighted_and_reported_in_input_order(contaminated_data):
    estimator = rdpd.DPDRegressor(random_state=0).fit(*contaminated_data)
    assert np.abs(np.append(estimator.intercept_, estimator.coef_) - [1, 2, -1]).max() < 4 * 0.03
    assert estimator.posterior_.names == ["Intercept", "km/h", "b", "scale"]
    assert estimator.outliers_[:40].all()
    assert estimator.outliers_[40:].sum() <= 3
    np.testing.assert_allclose(estimator.weights_, rdpd.Regression(*contaminated_data).fit().weights, atol=0.01)
    np.testing.assert_array_equal(estimator.posterior_.weights.sort_index(), estimator.weights_)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_feature_names_are_stored_and_mismatch_warns(estimator_type, contaminated_data):
    X = contaminated_data[0]
    y = np.arange(400) % 2 if estimator_type is rdpd.DPDClassifier else contaminated_data[1]
    estimator = estimator_type(draws=100, random_state=0).fit(X, y)
    assert estimator.feature_names_in_.tolist() == ["km/h", "b"]
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(estimator.predict(X.to_numpy()), estimator.predict(X))
    assert not hasattr(estimator.fit(X.to_numpy(), y), "feature_names_in_")
    with pytest.warns(UserWarning, match="fitted without feature names"):
        estimator.predict(X)


def test_refit_invalidates_cached_row_attributes(contaminated_data):
    X, y = contaminated_data
    estimator = rdpd.DPDRegressor(random_state=0)
    assert not hasattr(estimator, "weights_")
    assert estimator.fit(X, y).outliers_[:40].all()
    assert estimator.weights_[:40].max() < 1e-6
    assert estimator.fit(X[::-1], y[::-1]).outliers_[-40:].all()
    assert estimator.weights_[-40:].max() < 1e-6


def test_duplicate_integer_valued_rows_are_merged(rng):
    X = rng.choice([-1.0, -0.0, 0.0, 1.0, 2.0], (5000, 4))
    y = rng.integers(0, 2, 5000)
    first_indices = np.unique(np.c_[X + 0.0, y], axis=0, return_index=True)[1]
    estimator = rdpd.DPDClassifier(random_state=0).fit(X, y)
    assert sorted(estimator.posterior_.weights.index) == sorted(first_indices)


def test_std_and_intervals_match_the_conjugate_result(rng):
    X = rng.normal(size=(20, 1))
    new_X = np.array([[0.0], [6.0]])
    estimator = rdpd.DPDRegressor(0, fixed={"scale": 2}, random_state=0).fit(X, X[:, 0] + rng.normal(0, 2, 20))
    draws = estimator.posterior_.draws.reshape(-1, 2)
    expected_std = np.sqrt(4 + (draws[:, :1] + draws[:, 1:] * new_X.T).var(0))
    means, std = estimator.predict(new_X, return_std=True)
    np.testing.assert_allclose(std, expected_std, rtol=0.07)  # 3 standard errors of an sd from 1,000 draws
    np.testing.assert_allclose(
        estimator.predict_interval(new_X), np.transpose(stats.norm.interval(0.95, means, std)), atol=0.5
    )


def test_predicted_std_excludes_outliers(contaminated_data):
    X, y = contaminated_data
    std = rdpd.DPDRegressor(random_state=0).fit(X, y).predict(X[:5], return_std=True)[1]
    np.testing.assert_allclose(std, 0.5, rtol=4 * 0.045)
    cauchy_estimator = rdpd.DPDRegressor(family="cauchy", random_state=0).fit(X, y)
    assert np.isinf(cauchy_estimator.predict(X[:5], return_std=True)[1]).all()


def test_poisson_agrees_with_scikit_learn(rng):
    X = rng.normal(size=(2000, 2))
    y = rng.poisson(np.exp(1 + X @ [0.5, -0.2]))
    estimator = rdpd.DPDRegressor(0, family="poisson", random_state=0).fit(X, y)
    np.testing.assert_allclose(estimator.coef_, PoissonRegressor(alpha=0).fit(X, y).coef_, atol=0.002)
    means, std = estimator.predict(X[:9], return_std=True)
    np.testing.assert_allclose(std**2, means, rtol=0.03)


def test_quantile_agrees_with_scikit_learn(contaminated_data):
    X, y = contaminated_data
    estimator = rdpd.BayesianQuantileRegressor(0.25, random_state=0).fit(X, y)
    reference = QuantileRegressor(quantile=0.25, alpha=0).fit(X, y)
    assert (np.abs(estimator.coef_ - reference.coef_) < estimator.posterior_.std()[1:3]).all()
    widths = np.ptp(estimator.predict_interval(X[:5], kind="mean"), axis=1)
    np.testing.assert_allclose(2 * 1.96 * estimator.predict(X[:5], return_std=True)[1], widths, rtol=0.15)


@pytest.mark.parametrize("labels", [["no", "yes"], ["c", "a", "b"]])
def test_classifier_agrees_with_logistic_regression(labels, rng):
    X = rng.normal(size=(1500, 2))
    y = np.array(labels)[(X @ rng.normal(size=(2, len(labels))) + rng.gumbel(size=(1500, len(labels)))).argmax(1)]
    estimator = rdpd.DPDClassifier(0, random_state=0).fit(X, y)
    reference = LogisticRegression().fit(X, y)
    np.testing.assert_allclose(estimator.coef_, reference.coef_, atol=0.04)  # allows for the reference's L2 penalty
    np.testing.assert_allclose(estimator.intercept_, reference.intercept_, atol=0.04)
    probabilities = estimator.predict_proba(X[:50])
    limits = estimator.predict_interval(X[:50])
    np.testing.assert_allclose(probabilities, reference.predict_proba(X[:50]), atol=0.01)
    assert ((limits[..., 0] < probabilities) & (probabilities < limits[..., 1])).all()


def test_integer_weights_equal_repeated_rows_in_any_order(contaminated_data, rng):
    X = contaminated_data[0].to_numpy()
    y = contaminated_data[1].to_numpy()
    weights = rng.integers(0, 4, len(y))
    repeated_indices = rng.permutation(np.arange(len(y)).repeat(weights))
    weighted = rdpd.DPDRegressor(random_state=0).fit(sparse.csr_array(X), y, weights)
    repeated = rdpd.DPDRegressor(random_state=0, n_jobs=-1).fit(X[repeated_indices], y[repeated_indices])
    np.testing.assert_array_equal(weighted.posterior_.draws, repeated.posterior_.draws)
    np.testing.assert_array_equal(weighted.weights_[repeated_indices], repeated.weights_)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_weights_that_sum_to_one_match_unweighted_fit(estimator_type, rng):
    X = rng.normal(size=(400, 2))
    y = X @ [1, -1] + rng.logistic(size=400)
    y = y > 0 if estimator_type is rdpd.DPDClassifier else y
    expected = estimator_type(random_state=0).fit(X, y).posterior_
    weighted = estimator_type(random_state=0).fit(X, y, np.full(400, 1 / 400)).posterior_
    # Each tolerance is 4 standard errors of a difference, at an effective sample size of 2,000.
    np.testing.assert_array_less(np.abs(weighted.mean() - expected.mean()), 0.13 * expected.std())
    np.testing.assert_allclose(weighted.std(), expected.std(), rtol=0.09)


@pytest.mark.parametrize("ensemble_type", [AdaBoostClassifier, BaggingClassifier])
def test_classifier_ensemble_approaches_bayes_rule(ensemble_type, rng):
    X = rng.normal(size=(1400, 2))
    scores = X @ [2, -1]
    y = np.where(scores + rng.logistic(size=1400) > 0, "yes", "no")
    ensemble = ensemble_type(rdpd.DPDClassifier(draws=200), n_estimators=5, random_state=0).fit(X[:400], y[:400])
    # The boundary's angle has a standard error of 0.06 radians, or 2% of the rows.
    assert np.mean((ensemble.predict(X[400:]) == "yes") != (scores[400:] > 0)) < 4 * 0.02


@pytest.mark.parametrize("ensemble_type", [AdaBoostRegressor, BaggingRegressor])
def test_regressor_ensemble_recovers_mean(ensemble_type, rng):
    X = rng.normal(size=(400, 2))
    means = X @ [2, -1]
    ensemble = ensemble_type(rdpd.DPDRegressor(draws=200), n_estimators=5, random_state=0)
    errors = ensemble.fit(X, means + rng.normal(size=400)).predict(X) - means
    assert np.sqrt(np.mean(errors**2)) < 3 * np.sqrt(3 / 400)  # the last factor is the error of least squares


@pytest.mark.filterwarnings("ignore::rdpd.DataWarning")  # one species is separated from the others
def test_class_with_remote_covariates_is_not_rejected():
    X, y = load_iris(return_X_y=True)
    estimator = rdpd.DPDClassifier(draws=200, random_state=0).fit(X, y)
    assert not estimator.outliers_[y == 0].any()
    assert estimator.score(X, y) > 0.95  # maximum likelihood misclassifies 2 of the 150


def test_n_jobs_follows_joblib(contaminated_data, monkeypatch):
    thread_counts = []
    sample = rdpd.Regression.sample

    def record_threads(model, *arguments, threads, **options):
        thread_counts.append(threads)
        return sample(model, *arguments, threads=threads, **options)

    monkeypatch.setattr(rdpd.Regression, "sample", record_threads)
    for n_jobs in None, 3, -1:
        rdpd.DPDRegressor(draws=100, n_jobs=n_jobs).fit(*contaminated_data)
    with joblib.parallel_config(n_jobs=5):
        rdpd.DPDRegressor(draws=100).fit(*contaminated_data)
    assert thread_counts == [1, 3, joblib.cpu_count(), 5]
    with pytest.raises(ValueError, match="n_jobs == 0"):
        rdpd.DPDRegressor(n_jobs=0).fit(*contaminated_data)


def test_default_random_state_follows_global_seed(contaminated_data):
    def fit_after_seeding(seed):
        np.random.seed(seed)  # noqa: NPY002
        return [rdpd.DPDRegressor(draws=100).fit(*contaminated_data).intercept_ for _ in range(2)]

    intercepts = fit_after_seeding(1)
    assert fit_after_seeding(1) == intercepts
    assert len({*intercepts, *fit_after_seeding(2)}) == 4


def test_mapping_of_columns_matches_data_frame(contaminated_data):
    X, y = contaminated_data
    columns = X.to_dict("list")
    estimator = rdpd.DPDRegressor(draws=100, random_state=0).fit(columns, y)
    expected = rdpd.DPDRegressor(draws=100, random_state=0).fit(X, y).predict(X)
    assert estimator.feature_names_in_.tolist() == list(X)
    np.testing.assert_allclose(estimator.predict(dict(reversed(columns.items()))), expected)


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_parallel_grid_search_over_pipeline_is_picklable(estimator_type, contaminated_data, rng):
    X, y = contaminated_data
    y = X["b"] + rng.logistic(size=len(X)) > 0 if estimator_type is rdpd.DPDClassifier else y
    pipeline = make_pipeline(StandardScaler(), estimator_type(draws=500, random_state=0)).set_output(transform="pandas")
    grid = {f"{estimator_type.__name__.lower()}__alpha": [0, 0.5]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(X[40:], y[40:])
    assert search.best_score_ > 0.6
    assert list(search.best_estimator_[-1].feature_names_in_) == list(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(X), search.predict(X))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (rdpd.DPDRegressor(family="multinomial"), "use DPDClassifier"),
        (rdpd.DPDRegressor(-1), "alpha"),
        (rdpd.BayesianQuantileRegressor([0.1, 0.9]), "one number"),
    ],
)
def test_invalid_parameters_raise(estimator, message, contaminated_data):
    with pytest.raises(ValueError, match=message):
        estimator.fit(contaminated_data[0], np.arange(400) % 3)


def test_optional_dependencies_are_imported_lazily_and_named_when_missing():
    script = """
import sys, rdpd
assert not {"sklearn", "pandas", "matplotlib", "dask", "scipy.stats", "arviz", "xarray"} & set(sys.modules)
sys.modules.update(sklearn=None, xarray=None, matplotlib=None)
from rdpd import *
posterior = IID([1.2, 0.3, 2.9, 1.7, 2.1, 0.8, 1.4, 1.55]).sample(rng=0)
for access_feature in (lambda: rdpd.DPDRegressor, posterior.to_arviz, posterior.plot_intervals):
    try:
        access_feature()
    except ModuleNotFoundError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout
    assert [message.split()[-1] for message in output.splitlines()] == ['".[sklearn]"', '".[arviz]"', '".[plot]"']
