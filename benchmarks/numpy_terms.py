"""Each family's sum of q in vectorized NumPy, as the baseline for timing the kernels.

Each value of `TERMS` takes the responses, the linear predictors and the trials, and returns log f and the integral of
f ** (1 + ALPHA).
"""

import numpy as np
from scipy import special

ALPHA = 0.5
POWER = 1 + ALPHA
LOG_2PI = np.log(2 * np.pi)


def build_location_scale_terms(compute_standard_log_density, compute_integral):
    def compute_terms(t, eta, trials):
        log_density = compute_standard_log_density((t - eta[0]) * np.exp(-eta[1]), *eta[2:]) - eta[1]
        return log_density, np.exp(-ALPHA * eta[1]) * compute_integral(*eta[2:])

    return compute_terms


def compute_student_log_density(z, shape):
    return 0.5 * np.log(shape) - special.betaln(0.5, 0.5 / shape) - (0.5 / shape + 0.5) * np.log1p(shape * z * z)


def compute_student_integral(shape):
    return (
        shape ** (ALPHA / 2) * special.beta(0.5, (POWER / shape + ALPHA) / 2) / special.beta(0.5, 0.5 / shape) ** POWER
    )


def compute_gamma_terms(t, eta, trials):
    shape = np.exp(-2 * eta[1]) if len(eta) > 1 else 1.0
    z = t - (eta[0] - np.log(shape))
    log_integral = special.gammaln(POWER * shape) - POWER * special.gammaln(shape) - POWER * shape * np.log(POWER)
    return shape * z - np.exp(z) - special.gammaln(shape), np.exp(log_integral)


def compute_pareto_terms(t, eta, trials):
    shape = np.exp(-eta[1])
    log_density = np.where(t >= eta[0], shape * eta[0] - eta[1] - (shape + 1) * t, -np.inf)
    return log_density, np.exp(-ALPHA * eta[0]) * shape**POWER / (POWER * shape + ALPHA)


def compute_beta_terms(responses, eta, trials):
    a = np.exp(-2 * eta[1]) * special.expit(eta[0])
    b = np.exp(-2 * eta[1]) - a
    log_beta = special.betaln(a, b)
    return a * responses[0] + b * responses[1] - log_beta, np.exp(
        special.betaln(POWER * a, POWER * b) - POWER * log_beta
    )


def compute_von_mises_terms(t, eta, trials):
    kappa = np.exp(-2 * eta[1])
    scaled_bessel = special.i0e(kappa)
    integral = special.i0e(POWER * kappa) / (2 * np.pi) ** ALPHA / scaled_bessel**POWER
    return kappa * (np.cos(t - eta[0]) - 1) - np.log(2 * np.pi * scaled_bessel), integral


def compute_bernoulli_terms(t, eta, trials):
    log_total = np.log1p(np.exp(eta[0]))
    return t * eta[0] - log_total, (1 + np.exp(POWER * eta[0])) * np.exp(-POWER * log_total)


def compute_categorical_terms(t, eta, trials):
    eta = np.array([np.zeros(len(t)), *eta])
    log_probabilities = eta - np.log(np.exp(eta).sum(0))
    return log_probabilities[t.astype(int), np.arange(len(t))], np.exp(POWER * log_probabilities).sum(0)


def compute_geometric_terms(t, eta, trials):
    p = special.expit(eta[0])
    return np.log(p) + (t - 1) * np.log1p(-p), p**POWER / (1 - (1 - p) ** POWER)


def build_count_terms(compute_log_pmf):
    """Return a function whose integral sums over 40 counts, about the minimum that is accurate for these data."""

    def compute_terms(t, eta, trials):
        counts = np.arange(40.0 if trials is None else trials[0] + 1)[:, None]
        return compute_log_pmf(t, eta, trials), np.exp(
            POWER * compute_log_pmf(counts, eta, None if trials is None else trials[0])
        ).sum(0)

    return compute_terms


def compute_binomial_log_pmf(y, eta, n):
    return y * eta[0] - n * np.log1p(np.exp(eta[0])) - special.betaln(y + 1, n - y + 1) - np.log1p(n)


def compute_negative_binomial_log_pmf(y, eta, trials):
    n = 1 / eta[1]
    log_total = np.log(n + np.exp(eta[0]))
    return y * (eta[0] - log_total) + n * (np.log(n) - log_total) - special.betaln(y + 1, n) - np.log(y + n)


def compute_multivariate_normal_terms(t, eta, trials):
    z = np.array([[np.exp(-eta[2]), 0], [eta[4], np.exp(-eta[3])]]) @ (t - eta[:2]).T
    log_peak = -LOG_2PI - eta[2] - eta[3]
    return log_peak - 0.5 * np.einsum("ij,ij->j", z, z), np.exp(ALPHA * log_peak) / POWER


compute_normal_terms = build_location_scale_terms(
    lambda z: -0.5 * z * z - LOG_2PI / 2, lambda: np.exp(-ALPHA * LOG_2PI / 2) / POWER**0.5
)
compute_gumbel_terms = build_location_scale_terms(lambda z: z - np.exp(z), lambda: special.gamma(POWER) / POWER**POWER)

TERMS = {
    "norm": compute_normal_terms,
    "laplace": build_location_scale_terms(lambda z: -np.abs(z) - np.log(2), lambda: 2**-ALPHA / POWER),
    "laplace_asymmetric": build_location_scale_terms(
        lambda z, s: -np.cosh(s) * np.abs(z) - np.sinh(s) * z - np.log(2 * np.cosh(s)),
        lambda s: (2 * np.cosh(s)) ** -ALPHA / POWER,
    ),
    "t": build_location_scale_terms(compute_student_log_density, compute_student_integral),
    "cauchy": build_location_scale_terms(lambda z: -np.log(np.pi * (1 + z * z)), lambda: compute_student_integral(1.0)),
    "logistic": build_location_scale_terms(lambda z: -z - 2 * np.log1p(np.exp(-z)), lambda: special.beta(POWER, POWER)),
    "gumbel_l": compute_gumbel_terms,
    "gumbel_r": build_location_scale_terms(lambda z: -z - np.exp(-z), lambda: special.gamma(POWER) / POWER**POWER),
    "expon": compute_gamma_terms,
    "gamma": compute_gamma_terms,
    "weibull_min": compute_gumbel_terms,
    "lognorm": compute_normal_terms,
    "pareto": compute_pareto_terms,
    "beta": compute_beta_terms,
    "vonmises": compute_von_mises_terms,
    "bernoulli": compute_bernoulli_terms,
    "categorical": compute_categorical_terms,
    "binom": build_count_terms(compute_binomial_log_pmf),
    "geom": compute_geometric_terms,
    "poisson": build_count_terms(lambda y, eta, trials: y * eta[0] - np.exp(eta[0]) - special.gammaln(y + 1)),
    "nbinom": build_count_terms(compute_negative_binomial_log_pmf),
    "multivariate_normal": compute_multivariate_normal_terms,
}


def compute_q_sum(likelihood, point):
    """Return the sum of q at `point`, with the linear predictors also computed in NumPy."""
    row_count = likelihood.row_count
    name = likelihood.family.name
    eta = [
        offset + (point[list(indices)].sum() if design is None else point[list(indices)] @ design[:, :row_count])
        for indices, design, offset in likelihood.predictor.blocks
    ]
    t = likelihood.kernel_columns[:, :row_count] if name == "beta" else likelihood.t
    log_density, integral = TERMS[name](t, eta, likelihood.trials)
    return (np.exp(ALPHA * log_density).sum() - row_count) / ALPHA - np.mean(integral) * row_count / POWER
