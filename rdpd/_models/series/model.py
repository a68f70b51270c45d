"""The base class of models of a series."""

from collections.abc import Sequence
from typing import Any, Self

from rdpd._core.spec import ModelSpec
from rdpd._models.base import Model
from rdpd._models.series.data import SeriesData
from rdpd._models.series.diagnostics import compute_series_weights, describe_series_fit, flag_series_outliers
from rdpd._models.series.forecast import forecast_series
from rdpd._models.series.predictor import SeriesPredictor
from rdpd._postestimation.methods import PostEstimation
from rdpd._strategy import Strategy

SERIES_POSTESTIMATION = PostEstimation(
    compute_series_weights, flag_series_outliers, describe_series_fit, forecast=forecast_series
)


class SeriesModel(Model):
    """A model whose data are `SeriesData` and whose predictor is a `SeriesPredictor`.

    Attributes
    ----------
    order : int
        The number of leading values that are conditioned on.
    """

    def __init__(
        self,
        predictor: SeriesPredictor,
        data: SeriesData,
        strategy: Strategy,
        postestimation: PostEstimation = SERIES_POSTESTIMATION,
        outcomes: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        self.order = data.order
        spec = ModelSpec(predictor.family, predictor, outcomes)
        super().__init__(spec, data, strategy, postestimation, dropped=int(data.is_missing.sum()), **options)

    def append_rows(self, *data: Any, **named: Any) -> Self:
        """Build the same model of a longer series.

        Parameters
        ----------
        *data
            The subsequent values, and then their `X` for a model with covariates or their `dt` for a `Diffusion`.
        **named
            The same by name.

        Returns
        -------
        Model
            The model of the old values followed by the new.
        """
        predictor = self.spec.predictor
        # The constructor would derive a new predictor from the longer series, under which psi means something else.
        model = object.__new__(type(self))
        extended = predictor.append_values(self.data, *data, **named)
        SeriesModel.__init__(model, predictor, extended, self.strategy, self.postestimation)
        return model
