"""Baselines for rdpd: the published posterior at alpha = 0.5 in JAX, and three samplers for it.

None has a high-breakdown initial point or calibration, and compilation is not timed.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import nutpie
from numpyro.infer import MCMC, NUTS
from nutpie.compiled_pyfunc import from_pyfunc
from scipy import special

jax.config.update("jax_enable_x64", True)

DRAW_COUNT = 4000
QUANTILE = 0.9
CHUNK_SIZE = 100
# The sum over k of mean^(1.5 k) / k!^1.5, highest power first; enough terms for the means in these data.
POISSON_COEFFICIENTS = special.factorial(np.arange(35, -1, -1)) ** -1.5


def sum_row_terms(family, eta, y, log_factorial, log_scale):
    """Return the terms of the log-likelihood that depend on the rows, summed over the first axis."""
    if family == "norm":
        terms = jnp.exp(-0.25 * jnp.exp(-2 * log_scale) * (y - eta) ** 2)
    elif family == "quantile":
        terms = jnp.maximum(QUANTILE * (y - eta), (QUANTILE - 1) * (y - eta))
    elif family == "bernoulli":
        sqrt_odds = jnp.exp((0.5 - y) * eta)
        sqrt_probability = 1 / jnp.sqrt(1 + sqrt_odds**2)
        terms = sqrt_probability * (2 - sqrt_probability**2 * (1 + sqrt_odds**3) / 1.5)
    else:
        mean = jnp.exp(eta)
        mean_power = jnp.exp(1.5 * eta)
        total = 0.0
        for coefficient in POISSON_COEFFICIENTS:
            total = total * mean_power + coefficient
        terms = 2 * jnp.exp(0.5 * (y * eta - mean - log_factorial)) - total * jnp.exp(-1.5 * mean) / 1.5
    return jnp.ones(len(y)) @ terms


def add_log_prior(family, total, theta, shape):
    row_count, column_count = shape
    log_prior = -(theta[:column_count] ** 2).sum(0) / 200
    log_scale = theta[-1]
    if family == "norm":
        total = (2 * total - row_count / 1.5**1.5) * jnp.exp(-0.5 * log_scale) / (2 * np.pi) ** 0.25
    elif family == "quantile":
        total = -total * jnp.exp(-log_scale) - row_count * log_scale
    if len(theta) > column_count:
        log_prior -= 3 * log_scale + 2 * jnp.exp(-log_scale)
    return total + log_prior


@partial(jax.jit, static_argnums=0)
def compute_log_density(family, theta, X, y, log_factorial):
    total = sum_row_terms(family, X @ theta[: X.shape[1]], y, log_factorial, theta[-1])
    return add_log_prior(family, total, theta, X.shape)


@partial(jax.jit, static_argnums=0)
def compute_log_densities(family, thetas, X, y, log_factorial):
    """Return the log density at each column of `thetas`. Rows are processed in chunks that fit in the cache."""

    def accumulate_chunk(total, chunk):
        return total + sum_row_terms(family, chunk[0] @ thetas[: X.shape[1]], *chunk[1:], thetas[-1]), None

    chunks = [array.reshape(len(y) // CHUNK_SIZE, CHUNK_SIZE, -1) for array in (X, y, log_factorial)]
    return add_log_prior(family, jax.lax.scan(accumulate_chunk, jnp.zeros(thetas.shape[1]), chunks)[0], thetas, X.shape)


compute_density_and_gradient = jax.jit(jax.value_and_grad(compute_log_density, argnums=1), static_argnums=0)
compute_hessian = jax.jit(jax.hessian(compute_log_density, argnums=1), static_argnums=0)


def fit_laplace_approximation(family, X, y):
    """Return the data as JAX arrays, a mode, and the Cholesky factor of the covariance at the mode."""
    X = np.c_[np.ones(len(y)), X]
    data = [jnp.asarray(array) for array in (X, y, special.gammaln(y + 1) if family == "poisson" else y)]
    theta = np.zeros(X.shape[1])
    gram = X.T @ X
    if family in ("norm", "quantile"):
        theta = np.linalg.solve(gram, X.T @ y)
        lower_quartile, median, upper_quartile, target_quantile = np.quantile(
            y - X @ theta, [0.25, 0.5, 0.75, QUANTILE]
        )
        theta[0] += median if family == "norm" else target_quantile
        theta = np.append(theta, np.log((upper_quartile - lower_quartile) / 1.35))
    if family == "quantile":  # the check loss has no Hessian, so the residuals' density near 0 approximates it
        density = 0.05 / np.quantile(np.abs(y - X @ theta[:-1]), 0.1)
        for _ in range(8):
            residuals = y - X @ theta[:-1]
            theta[:-1] += np.linalg.solve(density * gram, X.T @ (QUANTILE - (residuals < 0)))
        theta[-1] = np.log(np.mean(residuals * (QUANTILE - (residuals < 0))))
        precision = len(y) * np.eye(len(theta))
        precision[:-1, :-1] = density * gram * np.exp(-theta[-1])
    else:
        for _ in range(50):
            eigenvalues, eigenvectors = np.linalg.eigh(-np.asarray(compute_hessian(family, theta, *data)))
            precision = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
            step = np.linalg.solve(precision, compute_density_and_gradient(family, theta, *data)[1])
            theta = theta + step / max(1, 2 * np.linalg.norm(step))
            if step @ precision @ step < 0.1:
                break
    return data, theta, np.linalg.cholesky(np.linalg.inv(precision))


def sample_batched_metropolis(family, X, y, seed):
    """Return independence Metropolis draws from a Laplace fit, with every proposal evaluated in one call."""
    data, mode, factor = fit_laplace_approximation(family, X, y)
    rng = np.random.default_rng(seed)
    df = min(100, max(8, len(y) // 12))
    z = rng.standard_normal((len(mode), DRAW_COUNT)) * np.sqrt(df / rng.chisquare(df, DRAW_COUNT))
    thetas = mode[:, None] + factor @ z
    log_ratios = np.asarray(compute_log_densities(family, thetas, *data)) + (df + len(mode)) / 2 * np.log1p(
        (z * z).sum(0) / df
    )
    current_index = 0
    current_log_ratio = -np.inf
    chain = []
    for index, (log_ratio, log_uniform) in enumerate(zip(log_ratios.tolist(), np.log(rng.random(DRAW_COUNT)).tolist())):
        if log_uniform < log_ratio - current_log_ratio:
            current_index = index
            current_log_ratio = log_ratio
        chain.append(current_index)
    return thetas.T[chain]


def build_numpyro_sampler(family, X, y):
    """Return a function from a seed to one chain's draws, initialized at the mode. It reuses its compiled code."""
    data, mode, _ = fit_laplace_approximation(family, X, y)
    kernel = NUTS(potential_fn=lambda theta: -compute_log_density(family, theta, *data))
    sampler = MCMC(kernel, num_warmup=300, num_samples=DRAW_COUNT, progress_bar=False)

    @jax.jit
    def run_chain(key):
        sampler.run(key, init_params=jnp.asarray(mode))
        return sampler.get_samples()

    return lambda seed: np.asarray(run_chain(jax.random.key(seed)))


def build_nutpie_sampler(family, X, y):
    data, mode, _ = fit_laplace_approximation(family, X, y)

    def compute_value_and_gradient(theta):
        value, gradient = compute_density_and_gradient(family, theta, *data)
        return float(value), np.asarray(gradient)

    model = from_pyfunc(
        len(mode),
        lambda: compute_value_and_gradient,
        lambda *_: lambda theta: {"theta": theta.copy()},
        [np.dtype(np.float64)],
        [mode.shape],
        ["theta"],
        make_initial_point_fn=lambda _: mode.copy(),
    )

    def run_chain(seed):
        trace = nutpie.sample(model, draws=DRAW_COUNT, tune=300, chains=1, cores=1, seed=seed, progress_bar=False)
        return trace.posterior["theta"].to_numpy()[0]

    return run_chain
