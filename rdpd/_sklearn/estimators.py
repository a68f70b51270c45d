"""Estimators for scikit-learn."""

import contextlib
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets

from rdpd._families.categorical import Categorical
from rdpd._models.quantile.model import QuantileRegression
from rdpd._models.regression import Regression, find_regression_family
from rdpd._postestimation.prediction import predict_sds
from rdpd._sklearn.base import PosteriorEstimator
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.execution import execution_context
from rdpd._utils.validation import InputArray

MIN_PROBABILITY = 2.0**-53  # the spacing of floats below 1; clipping by it keeps log odds finite


class PosteriorRegressor(RegressorMixin, PosteriorEstimator, ABC):
    """The methods that the regressors share."""

    _is_std_of_mean = False  # whether `return_std` describes the prediction rather than a new observation

    @abstractmethod
    def _build_model(self, X: InputArray, y: Array, **options: Any) -> Any:
        """Return the model of the merged rows. `options` are its `intercept` and `weights`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Draw from the posterior.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.
        y : array-like of shape (n_samples,)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            If all are integers, the number of observations that each row represents. Otherwise they are sampling
            weights, whose sum has no effect.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._sample_posterior(self._build_model, *self._read_training_data(X, y, sample_weight, is_numeric=True))
        coefficients = self._compute_coefficients(1)[0]
        self.intercept_ = float(coefficients[0])
        self.coef_ = coefficients[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the posterior mean of the prediction.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.
        return_std : bool
            Whether to return standard deviations too.

        Returns
        -------
        mean : ndarray of shape (n_samples,)
            The predictions.
        std : ndarray of shape (n_samples,)
            Only if `return_std`. For `DPDRegressor`, the standard deviation of a new uncontaminated observation; for
            `BayesianQuantileRegressor`, the posterior standard deviation of the quantile.
        """
        X = self._read_new_rows(X)
        means = self.posterior_.predict(X)
        with execution_context():
            return (means, predict_sds(self.posterior_.fitted, X, self._is_std_of_mean)) if return_std else means

    def predict_interval(self, X: Any, level: float = 0.95, kind: str = "observation") -> Array:
        """Return a prediction interval for each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.
        level : float
            The probability of each interval.
        kind : {"observation", "mean"}
            Whether the interval is for a new uncontaminated observation or for the quantity that `predict` estimates.

        Returns
        -------
        ndarray of shape (n_samples, 2)
            The lower and upper limits.
        """
        X = self._read_new_rows(X)
        return self.posterior_.predict_interval(X, level, kind)


@dataclass(eq=False, repr=False)
class DPDRegressor(PosteriorRegressor):
    """Robust Bayesian regression as a scikit-learn estimator.

    Parameters
    ----------
    alpha : float, "auto" or "hyvarinen"
        0 gives ordinary Bayes; larger values trade efficiency for robustness. A string names a rule that chooses the
        value, as in `Regression.fit`. It is not a penalty.
    family : str or scipy.stats distribution
        The distribution of the response, as in `Regression`.
    link : str, optional
        The link function; the default is that of `family`.
    fixed : dict, optional
        Values, by name, of the family's parameters that are not estimated.
    fit_intercept : bool
        Whether to add an intercept.
    prior : dict or callable, optional
        As in `Regression.sample`.
    draws : int
        The number of posterior draws.
    n_jobs : int, optional
        The number of threads in `fit`, as in joblib: None is 1 outside ``joblib.parallel_config``, and -1 is every
        core. The draws don't depend on it.
    random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
        A seed or generator. None uses NumPy's global random state.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The posterior means of the slopes, on the scale of the link.
    intercept_ : float
        The posterior mean of the intercept, or 0 without `fit_intercept`.
    posterior_ : Posterior
        Its rows are the distinct rows of `X`, reordered, and indexed by their first occurrence.
    weights_ : ndarray of shape (n_samples,)
        The weight of each row of `X` in the fit, computed on first use.
    outliers_ : ndarray of bool, shape (n_samples,)
        Whether each row of `X` is flagged as an outlier, computed on first use.
    alpha_ : float
        The value of `alpha` that was used.

    References
    ----------
    Ghosh and Basu (2016). Robust Bayes estimation using the density power divergence. Annals of the Institute of
    Statistical Mathematics 68, 413-437.

    Examples
    --------
    >>> import rdpd
    >>> stars = rdpd.datasets.stars()
    >>> regressor = rdpd.DPDRegressor(random_state=0).fit(stars[["log_temperature"]], stars["log_light"])
    >>> regressor.coef_.round()
    array([3.])
    >>> int(regressor.outliers_.sum())
    4
    """

    alpha: float | str = 0.5
    _: KW_ONLY
    family: Any = "norm"
    link: str | None = None
    fixed: Any = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        # Tags must be available for any parameters; `fit` reports invalid ones.
        with contextlib.suppress(TypeError, ValueError), execution_context():
            family = find_regression_family(self.family, self.link, has_trials=False)
            tags.target_tags.positive_only = not family.contains(np.array([-1.0]), None)[0]
        return tags

    def _build_model(self, X: InputArray, y: Array, **options: Any) -> Regression:
        model = Regression(X, y, self.family, link=self.link, fixed=self.fixed, **options)
        if model.outcomes is not None:
            raise ValueError(
                f"family must have a numeric response; got {self.family!r}. For classes, use DPDClassifier."
            )
        return model


@dataclass(eq=False, repr=False)
class BayesianQuantileRegressor(PosteriorRegressor):
    """Bayesian regression of one quantile as a scikit-learn estimator.

    Parameters
    ----------
    quantile : float
        The quantile's probability, between 0 and 1.
    alpha : float or "auto"
        A value above 0 excludes rows that lie far from a robust median. It is not a penalty.
    fit_intercept : bool
        Whether to add an intercept.
    prior : dict or callable, optional
        As in `Regression.sample`.
    draws : int
        The number of posterior draws.
    n_jobs : int, optional
        The number of threads in `fit`, as in joblib: None is 1 outside ``joblib.parallel_config``, and -1 is every
        core. The draws don't depend on it.
    random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
        A seed or generator. None uses NumPy's global random state.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        The posterior means of the slopes.
    intercept_ : float
        The posterior mean of the intercept, or 0 without `fit_intercept`.
    posterior_ : Posterior
        Its rows are the distinct rows of `X`, reordered, and indexed by their first occurrence.
    weights_ : ndarray of shape (n_samples,)
        The weight of each row of `X` in the fit, computed on first use.
    outliers_ : ndarray of bool, shape (n_samples,)
        Whether each row of `X` is flagged as an outlier, computed on first use.
    alpha_ : float
        The value of `alpha` that was used.

    References
    ----------
    Yu and Moyeed (2001). Bayesian quantile regression. Statistics & Probability Letters 54, 437-447.

    Examples
    --------
    >>> import rdpd
    >>> engel = rdpd.datasets.engel()
    >>> regressor = rdpd.BayesianQuantileRegressor(0.9, random_state=0).fit(engel[["income"]], engel["food"])
    >>> regressor.coef_.round(1)
    array([0.7])
    """

    quantile: float = 0.5
    _: KW_ONLY
    alpha: float | str = 0.0

    _is_std_of_mean = True  # the working likelihood does not model the dispersion of an observation

    def _build_model(self, X: InputArray, y: Array, **options: Any) -> QuantileRegression:
        if np.ndim(self.quantile):
            raise ValueError(
                f"quantile must be one number; got {self.quantile!r}. For several, use QuantileRegression."
            )
        return QuantileRegression(X, y, self.quantile, **options)


@dataclass(eq=False, repr=False)
class DPDClassifier(ClassifierMixin, PosteriorEstimator):
    """Robust Bayesian logistic regression of two or more classes as a scikit-learn estimator.

    Parameters
    ----------
    alpha : float or "auto"
        0 gives ordinary Bayes; larger values trade efficiency for robustness. It is not a penalty.
    link : {"logit", "probit", "cloglog"}, optional
        The link function. The default, ``"logit"``, is the only one for more than two classes.
    fit_intercept : bool
        Whether to add an intercept.
    prior : dict or callable, optional
        As in `Regression.sample`.
    draws : int
        The number of posterior draws.
    n_jobs : int, optional
        The number of threads in `fit`, as in joblib: None is 1 outside ``joblib.parallel_config``, and -1 is every
        core. The draws don't depend on it.
    random_state : int, numpy.random.RandomState or numpy.random.Generator, optional
        A seed or generator. None uses NumPy's global random state.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The posterior means of the slopes. As in ``LogisticRegression``, there is one row for two classes, and otherwise
        a row for each class, with the rows summing to zero. `posterior_` instead takes the first class as reference.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The posterior means of the intercepts, or 0 without `fit_intercept`.
    posterior_ : Posterior
        Its rows are the distinct rows of `X`, reordered, and indexed by their first occurrence.
    weights_ : ndarray of shape (n_samples,)
        The weight of each row of `X` in the fit, computed on first use.
    outliers_ : ndarray of bool, shape (n_samples,)
        Whether each row of `X` is flagged as an outlier, computed on first use.
    alpha_ : float
        The value of `alpha` that was used.

    References
    ----------
    Ghosh and Basu (2016). Robust Bayes estimation using the density power divergence. Annals of the Institute of
    Statistical Mathematics 68, 413-437.

    Examples
    --------
    >>> import rdpd
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 1))
    >>> y = np.where(2 * X[:, 0] + rng.logistic(size=500) > 0, "yes", "no")
    >>> classifier = rdpd.DPDClassifier(random_state=0).fit(X, y)
    >>> classifier.predict([[-1.0], [1.0]]).tolist()
    ['no', 'yes']
    """

    alpha: float | str = 0.5
    _: KW_ONLY
    link: str | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._supports_multiple_classes()
        return tags

    def _supports_multiple_classes(self) -> bool:
        return self.link in (None, *Categorical.links)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Draw from the posterior.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), optional
            If all are integers, the number of observations that each row represents. Otherwise they are sampling
            weights, whose sum has no effect.

        Returns
        -------
        self
            The fitted estimator.
        """
        X, y, weights = self._read_training_data(X, y, sample_weight, is_numeric=False)
        check_classification_targets(y)
        self.classes_ = np.unique(y if weights is None else y[weights > 0])
        if len(self.classes_) < 2:
            raise ValueError(f"y must have two classes or more; got one class, {format_items(self.classes_)}.")
        is_binary = len(self.classes_) == 2
        if not (is_binary or self._supports_multiple_classes()):
            raise ValueError(
                f"Only binary classification is supported. With link={self.link!r}, y must have two classes; got "
                f'{len(self.classes_)}. Use link="logit", or sklearn.multiclass.OneVsRestClassifier.'
            )
        build_model = partial(Regression, family="bernoulli" if is_binary else "multinomial", link=self.link)
        codes = self.classes_.searchsorted(y).astype(np.float64)
        self._sample_posterior(build_model, X, codes, weights, None if is_binary else self.classes_)
        coefficients = self._compute_coefficients(len(self.classes_) - 1)
        if not is_binary:
            coefficients = np.pad(coefficients, [(1, 0), (0, 0)])  # adds the reference class
            coefficients -= coefficients.mean(0)
        self.intercept_ = coefficients[:, 0]
        self.coef_ = coefficients[:, 1:]
        return self

    def predict_proba(self, X: Any) -> Array:
        """Return the probability of each class, averaged over the posterior.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        X = self._read_new_rows(X)
        probabilities = self.posterior_.predict(X)
        return np.column_stack([1 - probabilities, probabilities]) if probabilities.ndim == 1 else probabilities

    def predict_log_proba(self, X: Any) -> Array:
        """Return the logarithm of `predict_proba`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The log probabilities, in the order of `classes_`.
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def decision_function(self, X: Any) -> Array:
        """Return finite scores computed from `predict_proba`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            For two classes, the log odds of the second; otherwise the log probability of each.
        """
        probabilities = self.predict_proba(X).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        return special.logit(probabilities[:, 1]) if len(self.classes_) == 2 else np.log(probabilities)

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.

        Returns
        -------
        ndarray of shape (n_samples,)
            Elements of `classes_`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        return self.classes_[class_indices]

    def predict_interval(self, X: Any, level: float = 0.95) -> Array:
        """Return a credible interval for the probability of each class.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The covariates.
        level : float
            The probability of each interval.

        Returns
        -------
        ndarray of shape (n_samples, n_classes, 2)
            The lower and upper limits.
        """
        X = self._read_new_rows(X)
        limits = self.posterior_.predict_interval(X, level, "mean")
        return np.stack([1 - limits[:, ::-1], limits], 1) if limits.ndim == 2 else limits
