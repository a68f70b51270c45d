"""Posteriors at several values of alpha."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rdpd._output.parameter_plots import plot_path

if TYPE_CHECKING:
    import pandas as pd


class AlphaPath:
    """Posteriors at increasing values of alpha, which `alphas` lists. ``path[0.3]`` is one of them.

    Parameters
    ----------
    posteriors : dict
        From each alpha, in increasing order, to its `Posterior`.
    """

    def __init__(self, posteriors: Mapping[float, Any]) -> None:
        self.alphas = list(posteriors)
        self._posteriors = posteriors

    def __getitem__(self, alpha: float) -> Any:
        nearest = min(self.alphas, key=lambda known: abs(known - alpha))
        if not abs(nearest - alpha) < 1e-9:
            raise KeyError(f"The path has no alpha={alpha!r}; it has {self.alphas}.")
        return self._posteriors[nearest]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._posteriors.values())

    def __len__(self) -> int:
        return len(self.alphas)

    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """Tabulate the parameters at each alpha.

        Parameters
        ----------
        level : float
            The probability of the intervals.

        Returns
        -------
        DataFrame with a row for each alpha and parameter
            Each posterior's `summary`.
        """
        import pandas as pd

        summaries = {posterior.alpha: posterior.summary(level) for posterior in self}
        return pd.concat(summaries, names=["alpha", "parameter"])

    plot = plot_path

    def __repr__(self) -> str:
        return f"Posterior means by alpha\n{self.summary()['mean'].unstack(sort=False)}"
