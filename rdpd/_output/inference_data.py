"""The conversion of a posterior to ArviZ's format."""

import dataclasses
import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import numpy as np

from rdpd._postestimation.loo_check import ElpdEstimates, describe_loo_failure, estimate_elpd, is_ordinary_bayes
from rdpd._postestimation.observations import Observations
from rdpd._postestimation.posterior_terms import compute_target_terms, has_target
from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import CalibrationWarning, RdpdWarning, emit_warnings
from rdpd._utils.execution import Executor, execution_context
from rdpd._utils.lazy import build_dask_error
from rdpd._utils.optional import import_optional

# Limits on the values in a group that has one for each draw and observation: where it was not requested (0.2 GB), and
# where it was (4 GB).
MAX_DEFAULT_ELEMENTS = 25_000_000
MAX_REQUESTED_ELEMENTS = 500_000_000
# The names that netCDF allows, less those that the posterior group itself uses.
VARIABLE_NAME = re.compile(r"(?!(chain|draw|parameter|parameter_name)\Z)\w[^/\x00-\x1f\x7f]{0,60}(?<!\s)")
# `arviz.loo` rejects a log likelihood of several variables with an error that lists their names, so this name is also
# a message. `arviz.psense` sums the variables, and `arviz.loo_pit` reads only "y".
ADJUSTMENT_NAME = "adjustment (loo is invalid; use rdpd.compare)"
SAMPLE_DIMENSIONS = ("chain", "draw")


def to_arviz(
    posterior: Any, log_likelihood: bool | None = None, posterior_predictive: bool | None = None, *, rng: Any = 0
) -> Any:
    """Convert the draws, the data and the terms of the posterior density to ArviZ's format.

    Each parameter is a variable. Those whose names netCDF forbids, such as ``"km/h"``, keep them as labels of the
    variable ``parameter``. An element of the dimension ``row`` is one observation, so a row with a frequency weight of
    3 appears three times.

    Parameters
    ----------
    log_likelihood, posterior_predictive : bool, optional
        Whether to include that group. By default it is included up to 25 million values (0.2 GB), and otherwise omitted
        with a warning. True raises the limit to 500 million.
    rng : int or numpy.random.Generator, optional
        A seed or generator for ``posterior_predictive``.

    Returns
    -------
    xarray.DataTree
        The groups ``posterior``, ``log_prior`` and ``sample_stats``, of shape (chain, draw); ``observed_data`` and
        ``constant_data``, of shape (row,); and ``log_likelihood`` and ``posterior_predictive``, of shape
        (chain, draw, row).

    Warns
    -----
    CalibrationWarning
        If ``arviz.loo`` would be wrong, as it is with rejected outliers, groups or sampling weights. It then raises
        TypeError; use `compare`.
    """
    xarray = import_optional("xarray", "arviz")
    rng = np.random.default_rng(rng)
    requests = {"log_likelihood": log_likelihood, "posterior_predictive": posterior_predictive}
    builder = _GroupBuilder(xarray, posterior)
    with execution_context() as executor:
        builder.add_parameter_groups()
        if posterior.model.data.is_partitioned:
            builder.reject_row_groups(requests)
        else:
            builder.add_row_groups(requests, rng, executor)
    emit_warnings(builder.warnings)
    for group in builder.groups.values():
        group.attrs |= {"inference_library": "rdpd", "inference_library_version": version("rdpd")}
    return xarray.DataTree.from_dict(builder.groups)


class _GroupBuilder:
    """Collects the datasets of one posterior by group name, and the warnings about them."""

    def __init__(self, xarray: Any, posterior: Any) -> None:
        self.xarray = xarray
        self.posterior = posterior
        self.fitted = posterior.fitted
        self.postestimation = posterior.model.postestimation
        self.members = getattr(self.fitted, "coupled_members", [self.fitted])  # several for several quantiles
        self.sample_shape = posterior.draws.shape[:2]
        self.sample_labels = dict(zip(SAMPLE_DIMENSIONS, map(np.arange, self.sample_shape)))
        self.groups: dict[str, Any] = {}
        self.warnings: list[RdpdWarning] = []

    def add_parameter_groups(self) -> None:
        """Add the groups that have no dimension for the observations."""
        posterior = self.posterior
        draws = dict(zip(posterior.names, np.moveaxis(posterior.draws, -1, 0)))
        self.groups["posterior"] = self._build_draw_dataset(draws).assign_attrs(
            model=repr(posterior.model), alpha=float(posterior.alpha), method=posterior.method
        )
        if log_priors := self.postestimation.compute_log_priors(self.fitted):
            self.groups["log_prior"] = self._build_draw_dataset(log_priors)
        diagnostics = [dataclasses.asdict(member.samples.diagnostics) for member in self.members]
        attributes = {name: [each[name] for each in diagnostics if each[name] is not None] for name in diagnostics[0]}
        self.groups["sample_stats"] = self._build_draw_dataset({}).assign_attrs(
            {name: values if len(values) > 1 else values[0] for name, values in attributes.items() if values}
        )

    def reject_row_groups(self, requests: Mapping[str, bool | None]) -> None:
        """Raise ValueError for a group that is requested of partitioned data, and warn of one that is the default."""
        for name, request in requests.items():
            if request:
                raise build_dask_error(name, "it holds every draw for every row")
            if request is None:
                self.warnings.append(
                    RdpdWarning(f"{name} is omitted for Dask data. Pass {name}=False to suppress this warning.")
                )

    def add_row_groups(self, requests: Mapping[str, bool | None], rng: np.random.Generator, executor: Executor) -> None:
        """Add the groups that have a value for each observation."""
        data = self.fitted.data
        responses = self.fitted.responses
        observations = Observations.from_data(data, MAX_DEFAULT_ELEMENTS)
        indices = observations.row_indices
        # Log densities are also computed for the rows of weight 0.
        has_log_likelihood = self._check_size(
            "log_likelihood", requests["log_likelihood"], max(len(indices), data.row_count) * len(self.members)
        )
        has_replicates = self._check_replicates(requests["posterior_predictive"], len(indices) * responses[0].size)
        constants = _collect_constants(data, observations)
        row_labels = {"row": np.arange(len(indices)) if "source_row" in constants else _convert_index(data)[indices]}
        response_dimensions = ("row", "variable")[: responses.ndim]
        self.groups["observed_data"] = self.xarray.Dataset({"y": (response_dimensions, responses[indices])}, row_labels)
        if constants:
            variables = {name: ("row", values) for name, values in constants.items()}
            self.groups["constant_data"] = self.xarray.Dataset(variables, row_labels)
        if has_log_likelihood:
            self._add_log_likelihood(observations, row_labels, executor)
        if not has_replicates:
            return
        try:
            replicates = self.postestimation.draw_replicates(self.fitted, indices, rng)
        except ValueError as error:  # SciPy rejects extreme parameters, such as a Poisson mean above 1e19
            message = f"posterior_predictive is omitted, since some draws are too extreme to simulate from ({error})."
            self.warnings.append(RdpdWarning(f"{message} Specify a more informative prior."))
        else:
            self.groups["posterior_predictive"] = self._build_row_dataset(replicates, response_dimensions, row_labels)

    def _check_replicates(self, request: bool | None, values_per_draw: int) -> bool:
        """Return whether to include the posterior predictive group, which needs a distribution of the response."""
        if self.postestimation.draw_replicates:
            return self._check_size("posterior_predictive", request, values_per_draw)
        if request:
            raise ValueError(
                f"posterior_predictive=True needs a distribution of y, which {type(self.posterior.model).__name__} "
                "doesn't model. Use Regression, or omit posterior_predictive."
            )
        return False

    def _check_size(self, name: str, request: bool | None, values_per_draw: int) -> bool:
        """Return whether to include the group `name`, for which the user's argument is `request`."""
        element_count = math.prod(self.sample_shape) * values_per_draw
        if request and element_count > MAX_REQUESTED_ELEMENTS:
            raise ValueError(
                f"{name} is limited to {MAX_REQUESTED_ELEMENTS:,} draws times observations; got {element_count:,}. "
                "Sample fewer draws. rdpd.compare needs none."
            )
        if request is not None or element_count <= MAX_DEFAULT_ELEMENTS:
            return request is None or bool(request)
        remedy = f"Pass {name}=True" if element_count <= MAX_REQUESTED_ELEMENTS else "Sample fewer draws"
        message = (
            f"{name} is omitted: it has {element_count:,} values ({element_count * 8e-9:.2g} GB), above the limit of "
            f"{MAX_DEFAULT_ELEMENTS:,}. {remedy} to include it, or pass {name}=False to suppress this warning."
        )
        self.warnings.append(RdpdWarning(message))
        return False

    def _add_log_likelihood(self, observations: Observations, row_labels: dict[str, Array], executor: Executor) -> None:
        """Add each observation's log density, and the log posterior density, which also needs a pass over the rows."""
        log_densities = self.postestimation.compute_log_densities(self.fitted)
        if self.fitted.data.frequencies is not None:
            log_densities = log_densities.take(observations.row_indices, 1)
        quantiles = getattr(self.posterior, "quantiles", ())
        labels = row_labels | ({"quantiles": np.array(quantiles)} if quantiles else {})
        self.groups["log_likelihood"] = group = self._build_row_dataset(log_densities, tuple(labels), labels)
        if not has_target(self.fitted):
            return
        generalized, log_posterior = np.sum([compute_target_terms(member, executor) for member in self.members], 0)
        self.groups["sample_stats"]["lp"] = SAMPLE_DIMENSIONS, log_posterior.reshape(self.sample_shape)
        if is_ordinary_bayes(self.fitted, observations):
            return
        by_member = np.moveaxis(np.atleast_3d(log_densities), -1, 0)
        member_estimates = [estimate_elpd(member, observations, each) for member, each in zip(self.members, by_member)]
        estimates = ElpdEstimates(*np.sum(member_estimates, 0))
        if cause := describe_loo_failure(self.fitted, observations, estimates):
            adjustment = generalized - by_member.sum((0, 2))
            group[ADJUSTMENT_NAME] = SAMPLE_DIMENSIONS, adjustment.reshape(self.sample_shape)
            self.warnings.append(_build_loo_warning(cause, estimates))

    def _build_draw_dataset(self, variables: Mapping[str, Array]) -> Any:
        """Return a dataset of `variables`, each of which has one value for each draw."""
        arrays = {name: values.reshape(self.sample_shape).copy() for name, values in variables.items()}
        forbidden_names = [name for name in arrays if not VARIABLE_NAME.fullmatch(name)]
        forbidden_arrays = [arrays.pop(name) for name in forbidden_names]
        dataset = self.xarray.Dataset(
            {name: (SAMPLE_DIMENSIONS, values) for name, values in arrays.items()}, self.sample_labels
        )
        if not forbidden_names:
            return dataset
        dataset["parameter"] = (*SAMPLE_DIMENSIONS, "parameter_name"), np.stack(forbidden_arrays, -1)
        return dataset.assign_coords(parameter_name=forbidden_names)

    def _build_row_dataset(self, values: Array, dimensions: tuple[str, ...], labels: dict[str, Array]) -> Any:
        """Return a dataset of the variable "y". The axes of `values` are the draws and then `dimensions`."""
        variable = (*SAMPLE_DIMENSIONS, *dimensions), values.reshape(*self.sample_shape, *values.shape[1:])
        return self.xarray.Dataset({"y": variable}, self.sample_labels | labels)


def _build_loo_warning(cause: str, estimates: ElpdEstimates) -> CalibrationWarning:
    return CalibrationWarning(
        f"arviz.loo is invalid for this posterior, which {cause}: it would give an elpd of about "
        f"{estimates.by_importance:.5g}, and approximate refitting gives {estimates.by_refitting:.5g}. It will raise "
        "TypeError; use rdpd.compare to compare models. Pass log_likelihood=False to suppress this warning."
    )


def _collect_constants(data: Any, observations: Observations) -> dict[str, Array]:
    """Return those that apply of each observation's row label, weight and cluster."""
    indices = observations.row_indices
    constants = {}
    if not np.diff(indices).all():
        constants["source_row"] = _convert_index(data)[indices]
    if observations.weights is not None:
        constants["weight"] = observations.weights
    if getattr(data, "groups", None) is not None:
        constants["group"] = np.array([str(label) for label in data.group_labels])[data.groups[indices]]
    return constants


def _convert_index(data: Any) -> Array:
    """Return the index of `data` in a type that netCDF can store, or row numbers if it is None or has duplicates."""
    index = data.index
    if index is None or not index.is_unique:
        return np.arange(data.row_count)
    if isinstance(index.dtype, np.dtype) and index.dtype.kind in "iufM":
        return index.to_numpy()
    return np.array([str(label) for label in index])
