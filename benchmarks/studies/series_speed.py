"""The time series models against arch and NumPyro, and their time against the length of the series.

python -m benchmarks.studies.series_speed [length] [NumPyro's draws; 0 skips it] [case ...]

Both samplers get Ghosh and Basu's posterior with the same normal priors, on one core; for the chain, its Dirichlet
posterior. NumPyro is initialized at the estimate and given its covariance, and its compilation is not timed. Ratios
are of CPU time per effective draw. For a diffusion that posterior has the Euler density; the default posterior, which
is timed beside it, has the exact transition and is a different target.
"""

import sys
import time
import warnings

import numpy as np
from arch import arch_model
from scipy import stats

import rdpd
from benchmarks.simulators.series import DT, SERIES
from rdpd._samplers.convergence import compute_ess

ALPHA = 0.5


def time_call(call, repeat_count=3):
    """Return the minimum CPU seconds of `call`, and its result."""
    times = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        result = call()
        times.append(time.process_time() - start_time)
    return min(times), result


def build_log_likelihood(name, y):
    """Return the sum of q up to a constant, or the chain's log posterior, as a JAX function of the parameters."""
    import jax
    import jax.numpy as jnp

    def sum_normal_terms(residuals, variance):
        powers = jnp.exp(-0.5 * ALPHA * residuals**2 / variance)
        return jnp.sum((2 * np.pi * variance) ** (-ALPHA / 2) * (powers / ALPHA - (1 + ALPHA) ** -1.5))

    def run_recursion(x, omega, a, b, backcast):
        return jax.lax.scan(lambda m, value: (omega + a * value + b * m, m), omega + (a + b) * backcast, x)[1]

    def compute_backcast(x):
        return np.average(x[:75], weights=0.94 ** np.arange(75))

    if name == "GARCH":
        backcast = compute_backcast((y - y.mean()) ** 2)
        return lambda p: sum_normal_terms(y - p[0], run_recursion((y - p[0]) ** 2, *p[1:], backcast))
    if name == "PoissonAR":
        grid = np.linspace(0, 60, 6001)
        log_factorials = jax.scipy.special.gammaln(y + 1)
        table = jnp.array((stats.poisson.pmf(np.arange(200)[:, None], grid) ** (1 + ALPHA)).sum(0))

        def sum_poisson_terms(p):
            means = run_recursion(y, *p, compute_backcast(y))
            indices = (100 * means).astype(int)
            integrals = table[indices] + (100 * means - indices) * (table[indices + 1] - table[indices])
            return jnp.sum(
                jnp.exp(ALPHA * (y * jnp.log(means) - means - log_factorials)) / ALPHA - integrals / (1 + ALPHA)
            )

        return sum_poisson_terms
    if name == "MarkovChain":
        counts = np.bincount(3 * y[:-1] + y[1:]).reshape(3, 3)
        return lambda p: jnp.sum(
            (counts - 0.5) * jnp.log(jnp.hstack([1 - p.reshape(3, 2).sum(1, keepdims=True), p.reshape(3, 2)]))
        )
    x = y[:-1]
    steps = np.diff(y)
    return {
        "AR(2)": lambda p: sum_normal_terms(y[2:] - p[0] - p[1] * y[1:-1] - p[2] * y[:-2], p[3] ** 2),
        "ou": lambda p: sum_normal_terms(steps - p[0] * (p[1] - x) * DT, p[2] ** 2 * DT),
        "cir": lambda p: sum_normal_terms(steps - p[0] * (p[1] - x) * DT, p[2] ** 2 * x * DT),
        "gbm": lambda p: sum_normal_terms(steps - p[0] * x * DT, p[1] ** 2 * x**2 * DT),
    }[name]


def sample_numpyro(log_likelihood, truth, estimate, draw_count, has_normal_prior):
    import jax
    from numpyro.infer.hmc import hmc

    factor = np.linalg.cholesky(estimate.cov)
    warmup_count = draw_count // 8

    def compute_potential(z):
        parameters = estimate.params + factor @ z
        log_prior = -0.5 * ((parameters - truth) ** 2).sum() if has_normal_prior else 0
        return -log_prior - log_likelihood(parameters)

    def run_chain(key):
        initialize_state, step = hmc(compute_potential)

        def advance_chain(state, _):
            state = step(state)
            return state, state.z

        state = initialize_state(np.zeros(len(truth)), warmup_count, adapt_mass_matrix=False, rng_key=key)
        return jax.lax.scan(advance_chain, state, length=warmup_count + draw_count)[1][warmup_count:]

    key = jax.random.PRNGKey(0)
    compiled = jax.jit(run_chain).lower(key).compile()
    seconds, z = time_call(lambda: np.asarray(compiled(key)), 1)
    return seconds, estimate.params + z @ factor.T


def compare_with_numpyro(name, length, draw_count):
    import jax

    jax.config.update("jax_enable_x64", True)
    simulate, build_model, truth, *_ = SERIES[name]
    y = simulate(np.random.default_rng(0), length)
    truth = np.array(truth, float)
    estimate = build_model(y).fit(ALPHA, safeguards=False)
    prior = {parameter: stats.norm(value, 1) for parameter, value in zip(estimate.names, truth)}
    options = {} if name == "MarkovChain" else {"prior": prior, "calibrate": False}
    rdpd_seconds, posterior = time_call(lambda: build_model(y).sample(ALPHA, **options, rng=0, threads=1), 2)
    default_seconds, default_posterior = time_call(lambda: build_model(y).sample(rng=0, threads=1), 2)
    seconds, peer_draws = sample_numpyro(build_log_likelihood(name, y), truth, estimate, draw_count, bool(options))
    seconds_per_draw = seconds / compute_ess(peer_draws[None]).min()
    mean_difference = np.abs((peer_draws.mean(0) - posterior.mean()) / posterior.std()).max()
    print(
        f"{name}: NumPyro {4000 * seconds_per_draw:.2f} s for 4,000 effective draws; "
        f"rdpd {rdpd_seconds:.3f} s, {seconds_per_draw * posterior.ess().min() / rdpd_seconds:.1f}x "
        f"(means differ by {mean_difference:.2f} sd); default posterior {default_seconds:.3f} s, "
        f"{seconds_per_draw * default_posterior.ess().min() / default_seconds:.1f}x",
        flush=True,
    )


def compare_with_arch(length):
    y = SERIES["GARCH"].simulate(np.random.default_rng(0), length)
    arch_seconds = time_call(lambda: arch_model(y).fit(disp="off"), 7)[0]
    for alpha in 0, ALPHA:
        rdpd_seconds = time_call(lambda alpha=alpha: rdpd.GARCH(y).fit(alpha), 7)[0]
        print(
            f"GARCH fit at alpha={alpha}: arch {1e3 * arch_seconds:.1f} ms, "
            f"rdpd {1e3 * rdpd_seconds:.1f} ms, {arch_seconds / rdpd_seconds:.1f}x"
        )


def print_length_scaling(name, length):
    simulate, build_model, *_ = SERIES[name]
    y = simulate(np.random.default_rng(0), 10 * length)
    short_seconds, long_seconds = (time_call(lambda n=n: build_model(y[:n]).fit())[0] for n in (length, 10 * length))
    print(
        f"{name}: fit {1e3 * short_seconds:.1f} ms, "
        f"and {long_seconds / short_seconds:.1f} times that at 10 times the length"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", rdpd.CalibrationWarning)
    length = int(sys.argv[1]) if sys.argv[1:] else 10_000
    draw_count = int(sys.argv[2]) if sys.argv[2:] else 4000
    compare_with_arch(length)
    for case in sys.argv[3:] or [name for name in SERIES if not name.startswith(("AR ", "own "))]:
        print_length_scaling(case, length)
        if draw_count:
            compare_with_numpyro(case, length, draw_count)
