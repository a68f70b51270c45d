"""Finite location mixtures, with the methods of a frozen scipy.stats distribution."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rdpd._models.mixture.component import Component
from rdpd._utils.arrays import Array
from rdpd._utils.execution import execution_context
from rdpd._utils.probability import check_probability
from rdpd._utils.validation import read_numbers

CHUNK_ELEMENTS = 1 << 20  # atoms times values
MAX_DENSITY_ELEMENTS = 200_000_000  # draws times values: 1.6 GB


def evaluate_in_chunks(function: Callable[[Array], Array], values: Array, chunk_size: int) -> Array:
    """Return `function` of consecutive chunks of the vector `values`, concatenated along the last axis."""
    chunks = np.split(values, range(chunk_size, len(values), chunk_size))
    with execution_context() as executor:
        return np.hstack(executor.map(function, chunks, "Evaluating the mixture"))


@dataclass(frozen=True, eq=False)
class MixtureDensity:
    """A finite mixture of one component density.

    Parameters
    ----------
    component : Component
        The family and its shapes.
    atoms, masses, scales : ndarray of shape (components,)
        Each component's location, probability and scale.
    """

    component: Component
    atoms: Array
    masses: Array
    scales: Array

    @classmethod
    def from_common_scale(cls, component: Component, atoms: Array, masses: Array, scale: float) -> Self:
        """Return the mixture of those `atoms` whose `masses` are positive, all at `scale`."""
        return cls(component, atoms[masses > 0], masses[masses > 0], np.full(np.count_nonzero(masses > 0), scale))

    def _evaluate(self, function: Callable[[Array], Array], z: ArrayLike) -> Any:
        values = read_numbers(z, "z")
        results = evaluate_in_chunks(function, values.ravel(), max(1, CHUNK_ELEMENTS // len(self.atoms)))
        return np.where(np.isnan(values), np.nan, results.reshape(values.shape))[()]

    def _average_components(self, method: str, z: ArrayLike) -> Any:
        function = getattr(self.component.standard, method)
        return self._evaluate(lambda chunk: function((chunk[:, None] - self.atoms) / self.scales) @ self.masses, z)

    def logpdf(self, z: ArrayLike) -> Any:
        """Compute the log density.

        Parameters
        ----------
        z : array_like
            The values at which to evaluate it.

        Returns
        -------
        float or ndarray
            The log densities, shaped like `z`.
        """
        kernel = self.component.build_kernel()
        if (self.scales == self.scales[0]).all():
            mixture = self.atoms[None], self.masses[None], self.scales[:1]
            return self._evaluate(lambda chunk: kernel.compute_mixture_log_densities(chunk, *mixture)[0], z)

        def sum_components(chunk: Array) -> Array:
            # The kernel takes one scale for each mixture, so each component is passed as a mixture of one atom.
            terms = kernel.compute_mixture_log_densities(chunk, self.atoms[:, None], self.masses[:, None], self.scales)
            return terms.max(0) + np.log(np.exp(terms - terms.max(0)).sum(0))

        return self._evaluate(sum_components, z)

    def pdf(self, z: ArrayLike) -> Any:
        """Compute the density.

        Parameters
        ----------
        z : array_like
            The values at which to evaluate it.

        Returns
        -------
        float or ndarray
            The densities, shaped like `z`.
        """
        return np.exp(self.logpdf(z))

    def cdf(self, z: ArrayLike) -> Any:
        """Compute the distribution function.

        Parameters
        ----------
        z : array_like
            The values at which to evaluate it.

        Returns
        -------
        float or ndarray
            The lower tail probabilities, shaped like `z`.
        """
        return self._average_components("cdf", z)

    def sf(self, z: ArrayLike) -> Any:
        """Compute the survival function.

        Parameters
        ----------
        z : array_like
            The values at which to evaluate it.

        Returns
        -------
        float or ndarray
            The upper tail probabilities, shaped like `z`.
        """
        return self._average_components("sf", z)

    def _invert_tail(self, q: ArrayLike, tail: str, inverse: str) -> Any:
        from scipy import optimize

        def find_quantile(probability: float) -> float:
            def compute_error(z: ArrayLike) -> Any:
                return self._average_components(tail, z) - probability

            # The components' quantiles bracket that of the mixture.
            quantiles = self.atoms + self.scales * getattr(self.component.standard, inverse)(probability)
            bracket = [quantiles.min(), quantiles.max()]
            if not (0 < probability < 1 and compute_error(bracket).prod() < 0):
                return bracket[0] if (probability < 0.5) == (tail == "cdf") else bracket[1]
            return optimize.brentq(compute_error, *bracket, xtol=1e-12 * self.scales.min(), maxiter=2000)

        return np.vectorize(find_quantile, [float])(read_numbers(q, "q"))[()]

    def ppf(self, q: ArrayLike) -> Any:
        """Invert `cdf`.

        Parameters
        ----------
        q : array_like
            Lower tail probabilities.

        Returns
        -------
        float or ndarray
            The quantiles, shaped like `q`.
        """
        return self._invert_tail(q, "cdf", "ppf")

    def isf(self, q: ArrayLike) -> Any:
        """Invert `sf`.

        Parameters
        ----------
        q : array_like
            Upper tail probabilities.

        Returns
        -------
        float or ndarray
            The quantiles, shaped like `q`.
        """
        return self._invert_tail(q, "sf", "isf")

    def support(self) -> tuple[float, float]:
        """Return the lower and upper ends of the support, as floats."""
        lower, upper = self.component.standard.support()
        return (self.atoms + lower * self.scales).min(), (self.atoms + upper * self.scales).max()

    def mean(self) -> float:
        """Return the mean, as a float."""
        return float(self.masses @ (self.atoms + self.scales * self.component.standard.mean()))

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Draw random values.

        Parameters
        ----------
        size : int or tuple of int, optional
            The shape of the result. The default is one value.
        random_state : int or numpy.random.Generator, optional
            A seed or generator.

        Returns
        -------
        float or ndarray of shape `size`
            The values.
        """
        rng = np.random.default_rng(random_state)
        indices = rng.choice(len(self.atoms), size, p=self.masses)
        return self.atoms[indices] + self.scales[indices] * self.component.standard.rvs(size, random_state=rng)

    def __repr__(self) -> str:
        return f"MixtureDensity({self.component.family.name}, {len(self.atoms)} components)"


@dataclass(frozen=True, eq=False, repr=False)
class MixturePredictive(MixtureDensity):
    """The distribution of a new observation: the posterior mean of the density.

    Parameters
    ----------
    component, atoms, masses, scales
        As in `MixtureDensity`.
    mixtures : tuple of ndarray
        The atoms and masses, shaped (draws, atoms), and the scales, shaped (draws,), of the draws that are averaged.
    """

    mixtures: tuple[Array, Array, Array]

    @classmethod
    def from_draws(cls, component: Component, atoms: Array, masses: Array, scales: Array) -> Self:
        """Return the average of the mixtures in the rows of `atoms`, `masses` and `scales`."""
        indices = np.nonzero(masses > 0)
        return cls(
            component, atoms[indices], masses[indices] / len(scales), scales[indices[0]], (atoms, masses, scales)
        )

    def draws(self, z: ArrayLike) -> Array:
        """Compute up to 1,000 posterior draws of the density.

        Parameters
        ----------
        z : array_like
            The finite values at which to evaluate it.

        Returns
        -------
        ndarray of shape (draws, *z.shape)
            The densities.
        """
        values = read_numbers(z, "z")
        draw_count = len(self.mixtures[0])
        if not np.isfinite(values).all():
            raise ValueError("z has missing or infinite values. Correct or remove them.")
        if values.size * draw_count > MAX_DENSITY_ELEMENTS:
            raise ValueError(f"z is limited to {MAX_DENSITY_ELEMENTS // draw_count:,} values; got {values.size:,}.")
        kernel = self.component.build_kernel()
        densities = evaluate_in_chunks(
            lambda chunk: np.exp(kernel.compute_mixture_log_densities(chunk, *self.mixtures)), values.ravel(), 512
        )
        return densities.reshape(draw_count, *values.shape)

    def band(self, z: ArrayLike, level: float = 0.95, *, simultaneous: bool = False) -> Array:
        """Compute credible limits for the density.

        Parameters
        ----------
        z : array_like
            The finite values at which to evaluate them.
        level : float
            The posterior probability with which the limits hold.
        simultaneous : bool
            Whether they hold at all of `z` at once.

        Returns
        -------
        ndarray of shape (*z.shape, 2)
            The lower and upper limits.
        """
        check_probability(level, "level")
        draws = self.draws(z)
        if not simultaneous:
            return np.moveaxis(np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0), 0, -1)
        # Take the envelope of the draws that deviate least. The square root makes their distribution nearly symmetric.
        roots = np.sqrt(draws.reshape(len(draws), -1))
        deviations = (np.abs(roots - roots.mean(0)) / (roots.std(0) + 1e-300)).max(1)
        central_draws = draws[deviations <= np.quantile(deviations, level, method="higher")]
        return np.stack([central_draws.min(0), central_draws.max(0)], -1)
