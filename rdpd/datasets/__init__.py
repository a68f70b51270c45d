"""Small data sets from the literature on robust statistics, as pandas objects."""

from importlib import resources
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["engel", "newcomb", "stackloss", "stars"]


def _read_dataset(name: str) -> "pd.DataFrame":
    import pandas as pd

    with resources.files(__name__).joinpath(f"{name}.csv").open() as file:
        return pd.read_csv(file)


def newcomb() -> "pd.Series":
    """Return Simon Newcomb's measurements of the passage time of light over a known distance, from 1882.

    Returns
    -------
    pandas.Series of shape (66,)
        The times, in nanoseconds above 24,800.

    References
    ----------
    .. [1] S. M. Stigler (1977), "Do robust estimators work with real data?", Annals of Statistics 5, 1055-1098.

    Examples
    --------
    >>> import rdpd
    >>> rdpd.datasets.newcomb().nsmallest(3).tolist()
    [-44, -2, 16]
    """
    return _read_dataset("newcomb")["time"]


def stackloss() -> "pd.DataFrame":
    """Return 21 days of operating data from a plant that oxidizes ammonia.

    Returns
    -------
    pandas.DataFrame of shape (21, 4)
        The covariates ``air_flow``, ``water_temp`` and ``acid_conc``, and the response ``stack_loss``.

    References
    ----------
    .. [1] K. A. Brownlee (1965), Statistical Theory and Methodology in Science and Engineering, 2nd edition, Wiley.

    Examples
    --------
    >>> import rdpd
    >>> list(rdpd.datasets.stackloss())
    ['air_flow', 'water_temp', 'acid_conc', 'stack_loss']
    """
    return _read_dataset("stackloss")


def stars() -> "pd.DataFrame":
    """Return C. Doom's measurements of the temperature and light intensity of 47 stars in the cluster CYG OB1.

    Returns
    -------
    pandas.DataFrame of shape (47, 2)
        The columns ``log_temperature`` and ``log_light``. Rows 10, 19, 29 and 33 are giant stars.

    References
    ----------
    .. [1] P. J. Rousseeuw and A. M. Leroy (1987), Robust Regression and Outlier Detection, Wiley, page 27.

    Examples
    --------
    >>> import rdpd
    >>> rdpd.datasets.stars().query("log_temperature < 3.6").index.tolist()
    [10, 19, 29, 33]
    """
    return _read_dataset("stars")


def engel() -> "pd.DataFrame":
    """Return Ernst Engel's data of 1857 on the income and food expenditure of 235 Belgian working-class households.

    Returns
    -------
    pandas.DataFrame of shape (235, 2)
        The columns ``income`` and ``food``, in francs per year.

    References
    ----------
    .. [1] R. Koenker and G. Bassett (1982), "Robust tests for heteroscedasticity based on regression quantiles",
       Econometrica 50, 43-61.

    Examples
    --------
    >>> import rdpd
    >>> list(rdpd.datasets.engel())
    ['income', 'food']
    """
    return _read_dataset("engel")
