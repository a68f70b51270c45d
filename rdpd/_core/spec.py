"""A model's specification, and the interfaces of its data and its predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from rdpd._families.base import Family, LinearPredictors
from rdpd._families.coordinates import Coordinates
from rdpd._utils.arrays import Array


class Dataset(Protocol):
    """The data of a model: independent rows, a series, or Dask partitions."""

    @property
    def row_count(self) -> int:
        """The number of terms in the likelihood."""

    @property
    def index(self) -> Any:
        """The pandas index of those rows, or None."""

    @property
    def y(self) -> Array:
        """The whole response. Its last `row_count` values have a term; a series conditions on the others."""

    @property
    def frequencies(self) -> Array | None:
        """The weight of each row, or None if all are 1."""

    @property
    def is_partitioned(self) -> bool:
        """Whether the rows are Dask partitions, so that no value is held for each row."""


class PredictionRows(Protocol):
    """Validated rows to predict at."""

    @property
    def index(self) -> Any:
        """Their pandas index, or None."""

    @property
    def trials(self) -> Array | None:
        """Their binomial trials, or None."""

    def __len__(self) -> int:
        """Return their number."""

    def take(self, span: slice) -> Self:
        """Return a subset of them, without an index."""


class Predictor(Protocol):
    """Maps parameters and rows to the family's linear predictors, all in the user's units."""

    def read_rows(self, data: Any, state: Any, arguments: Mapping[str, Any]) -> Any:
        """Return the `PredictionRows` that a user's `arguments` describe; the rows of `data` if there are none.

        `state` is the `FitState`, for a predictor that filters its inputs by the fit.
        """

    def compute_linear_predictors(self, psi: Array, rows: Any, coordinates: Coordinates) -> LinearPredictors:
        """Return each linear predictor, after any link, as an array that broadcasts to (len(psi), len(rows))."""


@dataclass(frozen=True)
class ModelSpec[PredictorType: Predictor]:
    """What a model assumes. It is immutable and holds no rows."""

    family: Family
    predictor: PredictorType
    outcomes: Sequence[Any] | None = None  # what the columns of a prediction stand for, if it has several
    default_alpha: float = 0.5
    is_mean_linear: bool = False  # in psi, so that a posterior's mean prediction needs only the mean of psi
