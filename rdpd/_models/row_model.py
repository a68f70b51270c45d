"""The base class of models of independent rows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

from rdpd._core.appending import join_rows
from rdpd._models.base import Model
from rdpd._utils.lazy import build_dask_error


class RowModel(Model):
    """A model whose data are `RowData` and whose predictor is a `TermPredictor`.

    `construct` builds the same model from other rows, which it takes by name. The other arguments are those of `Model`.
    """

    def __init__(self, construct: Callable[..., Any], /, *components: Any, **options: Any) -> None:
        self._construct = construct
        super().__init__(*components, **options)

    def append_rows(self, *data: Any, **named: Any) -> Self:
        """Build the same model of more rows.

        Parameters
        ----------
        *data
            The new rows: ``X, y``; ``y`` for an `IID` model; or a data frame for a model from a formula.
        **named
            The same by name, and the new rows' `weights`, `offset`, `trials`, `groups`, `scale_X` or `missing`.

        Returns
        -------
        Model
            The model of the old rows followed by the new.
        """
        if self.data.is_partitioned:
            raise build_dask_error("update", "it copies the rows", "Concatenate the Dask collections, and sample again")
        predictor = self.spec.predictor
        arguments, formula_dropped = self._read_appended_arguments(data, named)
        arguments, dropped = join_rows(self.data, predictor.column_names, arguments)
        model = self._construct(**arguments)
        model.dropped = self.dropped + formula_dropped + dropped
        return RowModel._with_predictor_fields(model, formulas=predictor.formulas, column_names=predictor.column_names)

    def _read_appended_arguments(self, data: tuple[Any, ...], named: dict[str, Any]) -> tuple[Mapping[str, Any], int]:
        """Return the new rows' arguments by name, and the number of rows that a formula dropped."""
        predictor = self.spec.predictor
        positional_names = ["X", "y"] if predictor.column_names else ["y"]
        if len(data) > len(positional_names) or named.keys() & positional_names[: len(data)]:
            raise TypeError(f"New rows take {' and '.join(positional_names)} once each, and other arguments by name.")
        given = {name: value for name, value in [*zip(positional_names, data), *named.items()] if value is not None}
        if not predictor.formulas:
            if "data" in given:
                raise TypeError("data is for a model from a formula. Give X and y.")
            return given, 0
        frames = [given.pop(name) for name in ("X", "data") if name in given]
        if "y" in given or len(frames) != 1:
            raise TypeError("This model came from a formula, so new rows are one data frame that holds the response.")
        return predictor.formulas.read_new_data(frames[0], given)

    def _with_predictor_fields(self, **fields: Any) -> Self:
        """Set fields of a newly constructed model's predictor that its constructor doesn't take."""
        self.spec = replace(self.spec, predictor=replace(self.spec.predictor, **fields))
        return self

    @classmethod
    def _from_arguments(cls, formulas: Any, dropped: int, /, *args: Any, **kwargs: Any) -> Self:
        """Construct the model from the arguments that `formulas` gave, which left out `dropped` rows."""
        model = cls(*args, **kwargs)
        model.dropped += dropped
        return model._with_predictor_fields(formulas=formulas)
