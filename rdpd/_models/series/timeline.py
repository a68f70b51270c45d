"""Validation that a user's series is complete and ordered, and the continuation of its index."""

from typing import Any

import numpy as np

from rdpd._utils.arrays import Array
from rdpd._utils.exceptions import format_items
from rdpd._utils.validation import InputArray, check_missing_option, check_size, get_index, read_vector

MAX_HOLIDAY_LENGTH = 7  # weekdays for which a market may close without that counting as a gap
DATE_TYPES = ("date", "datetime", "datetime64")
ISO_DATE_PATTERN = r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d.*)?)?"
MAX_EXPANSION = 100  # the limit on the length of an index with its gaps filled, over its given length
GRID_TOLERANCE = 0.05  # in steps, which allows for rounded fractional years


def read_series(
    values: Any, label: str, is_regular: bool = True, missing: str = "raise", has_missing_option: bool = False
) -> InputArray:
    """Return a validated copy of a series, which must be equally spaced if `is_regular`.

    If `missing` is "drop", its missing values are NaN, including those at the times that a regular index omits. Errors
    suggest that option if `has_missing_option`.
    """
    series = complete_series(read_vector(values, label), is_regular, missing, has_missing_option)
    return series._replace(values=series.values.copy())


def complete_series(series: InputArray, is_regular: bool, missing: str, has_missing_option: bool) -> InputArray:
    """Validate `series`, and return it with NaN at each omitted time. The arguments are those of `read_series`."""
    check_missing_option(missing)
    check_complete(series, missing if has_missing_option or missing == "drop" else None)
    check_size(series)
    if len(series.values) and np.isnan(series.values).all():
        raise ValueError(f"All {len(series.values)} values of {series.label} are missing. Give observed values.")
    if series.index is None or (times := _to_times(index := _parse_dates(series.index))) is None:
        return series
    if (unsorted := np.flatnonzero(~(times[1:] > times[:-1]))).size:
        raise ValueError(
            f"The index of {series.label} must increase, but is unsorted or repeats: {index[unsorted[0]]} is followed "
            f"by {index[unsorted[0] + 1]}. Call sort_index(), and merge or drop repeated times."
        )
    if not is_regular or not (gaps := _find_gaps(index, np.diff(times))).size:
        return series
    if missing == "drop" and (full_index := _build_full_index(index, times, gaps)) is not None:
        return reindex_values(series, _format_like(full_index, series.index))
    remedy = "Impute the gaps"
    if missing == "drop":
        remedy = f"Its times lie on no regular grid of at most {MAX_EXPANSION} times its length, so resample it"
    elif has_missing_option:
        remedy = 'Pass missing="drop" to treat the gaps as missing values'
    raise ValueError(
        f"The index of {series.label} has {len(gaps)} {'gaps' if len(gaps) > 1 else 'gap'}: {index[gaps[0]]} is "
        f"followed by {index[gaps[0] + 1]}. The values must be equally spaced. {remedy}, or pass "
        f"{series.label}.to_numpy() to take the values as consecutive."
    )


def reindex_values(data: InputArray, index: Any) -> InputArray:
    """Return `data` on `index`, which includes its own labels, with NaN at the others."""
    if index is None or len(index) == len(data.values):
        return data
    values = np.full((len(index), *data.values.shape[1:]), np.nan)
    values[index.get_indexer(data.index)] = data.values
    return data._replace(values=values, index=index)


def check_complete(data: InputArray, missing: str | None = None) -> None:
    """Check that every value is finite, or NaN if `missing` is "drop". `missing` is None where it is no option."""
    for column, values in enumerate(np.atleast_2d(data.values.T)):
        if (invalid_indices := np.flatnonzero(np.isinf(values) if missing == "drop" else ~np.isfinite(values))).size:
            labels = invalid_indices if data.index is None else data.index[invalid_indices]
            names = labels if labels.dtype.kind in "iuf" else [str(label) for label in labels]
            if missing == "drop":
                raise ValueError(
                    f"{data.describe_column(column)} has infinite values at {format_items(names)}. Correct them, or "
                    "set them to NaN."
                )
            remedy = 'Pass missing="drop" to leave out NaN' if missing else "Impute them"
            raise ValueError(
                f"{data.describe_column(column)} has missing or infinite values at {format_items(names)}, but a series "
                f"must have no gaps. {remedy}, or fit a range of times without any."
            )


def check_complete_rows(frequencies: Array | None, min_count: int, label: str, model_name: str) -> None:
    """Check that at least `min_count` rows have `frequencies` of 1, which marks those without a missing value."""
    if frequencies is not None and frequencies.sum() < min_count:
        raise ValueError(
            f"Only {frequencies.sum():.0f} values of {label} are observed together with their lags and covariates, too "
            f"few for {model_name}, which needs at least {min_count}. Impute some values, or use a smaller model."
        )


def check_length(series: InputArray, min_length: int, model_name: str) -> None:
    if len(series.values) < min_length:
        raise ValueError(
            f"{series.label} has length {len(series.values)}, too short for {model_name}, which needs at least "
            f"{min_length}. Give a longer series, or a smaller model."
        )


def check_not_constant(series: InputArray) -> None:
    if (series.values == series.values[0]).all():
        raise ValueError(f"{series.label} is constant at {series.values[0]:g}, so it has no variance to model.")


def _find_date_format(index: Any) -> str | None:
    """Return the format of an `index` of ISO 8601 dates as text; None for any other index."""
    if not len(index) or index.inferred_type != "string" or not index.str.fullmatch(ISO_DATE_PATTERN).all():
        return None
    from pandas.tseries.api import guess_datetime_format

    return guess_datetime_format(index[0])


def _parse_dates(index: Any) -> Any:
    """Return `index` as dates if it holds ISO 8601 dates as text, and otherwise unchanged."""
    import pandas as pd

    if (date_format := _find_date_format(index)) is None:
        return index
    dates = pd.to_datetime(index, format="ISO8601", errors="coerce", utc="%z" in date_format)
    return index if dates.hasnans else dates


def _format_like(dates: Any, index: Any) -> Any:
    """Return `dates` as text in the format of `index` if that holds text, and otherwise unchanged."""
    date_format = _find_date_format(index)
    return dates if date_format is None else dates.strftime(date_format)


def _build_full_index(index: Any, times: Array, gaps: Array) -> Any:
    """Return the regular index from which `index` omits times after the positions `gaps`; None if there is none."""
    import pandas as pd

    step = np.diff(times).min()
    if times[-1] - times[0] > MAX_EXPANSION * len(times) * step:
        return None
    if index.inferred_type in DATE_TYPES:
        full_dates = _build_full_dates(pd.DatetimeIndex(index), gaps)
        return (
            pd.Index(full_dates.date, name=index.name)
            if full_dates is not None and index.inferred_type == "date"
            else full_dates
        )
    multiples = np.diff(times) / step
    if np.abs(multiples - np.rint(multiples)).max() > GRID_TOLERANCE:
        return None
    positions = np.append(0, np.rint(multiples).cumsum()).astype(np.intp)
    all_positions = np.arange(positions[-1] + 1)
    if times.dtype.kind == "f":
        return pd.Index(np.interp(all_positions, positions, times), name=index.name)
    if (np.diff(times) % step).any():
        return None
    if isinstance(index, pd.PeriodIndex):
        return pd.PeriodIndex.from_ordinals(times[0] + step * all_positions, freq=index.freq, name=index.name)
    shortest = int(np.diff(times).argmin())
    return pd.Index(index[0] + (index[shortest + 1] - index[shortest]) * all_positions, name=index.name)


def _build_full_dates(dates: Any, gaps: Array) -> Any:
    """Return the regular dates from which `dates` omits some after the positions `gaps`; None if there are none."""
    import pandas as pd

    if _is_trading_calendar(dates):  # holidays stay consecutive, and only the long gaps are filled
        fillers = [pd.bdate_range(dates[gap], dates[gap + 1], normalize=False, unit=dates.unit) for gap in gaps]
        return dates.append(fillers).unique().sort_values().rename(dates.name)
    step = (dates[1:] - dates[:-1]).min()
    frequencies: list[Any] = [step]
    if day_count := round(step / pd.Timedelta(days=1)):
        frequencies.append(f"{day_count}D")  # calendar days, across changes of the clocks
    if day_count >= 26:
        month_count = round(day_count / 30.4)
        frequencies = [f"{month_count}{anchor}" for anchor in ("MS", "ME", "BMS", "BME")] + frequencies
        frequencies.append(pd.DateOffset(months=month_count))
    for frequency in frequencies:
        full_dates = pd.date_range(dates[0], dates[-1], freq=frequency, name=dates.name, unit=dates.unit)
        if dates.isin(full_dates).all():
            return full_dates
    return None


def _to_days(index: Any) -> Array:
    import pandas as pd

    return pd.DatetimeIndex(index).tz_localize(None).to_numpy().astype("datetime64[D]")


def _is_trading_calendar(index: Any) -> bool:
    """Return whether the dates in `index` are weekdays, most of them consecutive."""
    days = _to_days(index)
    return bool(np.is_busday(days).all() and np.median(np.busday_count(days[:-1], days[1:])) == 1)


def _to_times(index: Any) -> Array | None:
    """Return `index` as numbers; None if it holds unordered labels."""
    import pandas as pd

    if index.inferred_type in ("date", "datetime"):
        index = pd.to_datetime(index, utc=True)
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return index.asi8  # type: ignore[union-attr]
    if index.dtype.kind not in "iuf":
        return None
    return index.to_numpy(np.float64 if index.dtype.kind == "f" else np.int64)


def _find_gaps(index: Any, spacings: Array) -> Array:
    """Return the positions in `index` that precede a gap. Trading days are consecutive across weekends and holidays."""
    if len(spacings) < 2 or spacings.max() < 1.5 * spacings.min() or _infer_frequency(index) is not None:
        return np.empty(0, np.intp)
    gaps = np.flatnonzero(spacings >= 1.5 * np.quantile(spacings, 0.1, method="lower"))
    if gaps.size and index.inferred_type in DATE_TYPES and _is_trading_calendar(index):
        days = _to_days(index)
        return np.flatnonzero(np.busday_count(days[:-1], days[1:]) > 1 + MAX_HOLIDAY_LENGTH)
    return gaps


def _infer_frequency(index: Any) -> Any:
    import pandas as pd

    has_frequency = isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return (index.freq or type(index)(index, freq="infer").freq) if has_frequency else None


def continue_index(index: Any, step_count: int) -> Any:
    """Return the next `step_count` labels of a regular `index`; None for any other."""
    import pandas as pd

    if index is None or len(index) < 2:
        return None
    if (dates := _parse_dates(index)) is not index:
        continued = continue_index(dates, step_count)
        return None if continued is None else _format_like(continued, index)
    if (frequency := _infer_frequency(index)) is not None:
        build_range: Any = pd.date_range if isinstance(index, pd.DatetimeIndex) else pd.timedelta_range
        return build_range(index[-1], periods=step_count + 1, freq=frequency, name=index.name, unit=index.unit)[1:]
    times = _to_times(index)
    if times is None or np.ptp(np.diff(times)) > 1e-6 * (times[1] - times[0]):
        return None
    spacing = index[-1] - index[-2]
    return pd.Index([index[-1] + k * spacing for k in range(1, step_count + 1)], name=index.name)


def check_future_dates(index: Any, labels: Any) -> None:
    """Check that a forecast's covariates, if their `labels` are dates, are those of the times that follow `index`."""
    if index is None or labels is None:
        return
    index, labels = _parse_dates(index), _parse_dates(labels)
    if labels.inferred_type != index.inferred_type or index.inferred_type not in (*DATE_TYPES, "period"):
        return
    if (expected := continue_index(index, len(labels))) is None:
        is_valid = index.append(labels).is_monotonic_increasing and labels[0] != index[-1]
    else:
        is_valid = (expected == labels).all()
    if not is_valid:
        raise ValueError(
            f"X is dated {format_items(labels, 3)}, but the forecast is for the times that follow {index[-1]}, in "
            "order. Give those rows, or pass X without an index."
        )


def join_series(series: InputArray, new: Any, new_values: Array | None = None) -> Any:
    """Return `series` followed by a user's `new` values, as a user would pass it. `new_values` are those, if read.

    Values without an index continue that of `series`, if it is regular.
    """
    if new_values is None:
        new_values = read_vector(to_sequence(new), series.label).values
    values = np.concatenate([series.values, new_values])
    labels = get_index(new)
    if labels is None:
        labels = continue_index(series.index, len(new_values))
    if series.index is None or labels is None:
        return values
    import pandas as pd

    index = series.index.append(labels)
    times = _to_times(_parse_dates(index))
    if len(labels) and times is not None and times[len(series.index)] <= times[len(series.index) - 1]:
        raise ValueError(
            f"New values must come after the fitted ones, which end at {series.index[-1]}; theirs start at "
            f"{labels[0]}. Remove the overlap, or pass them without an index to take them as the next."
        )
    return pd.Series(values, index)


def to_sequence(values: Any) -> Any:
    """Return a scalar as a sequence of length 1, and anything else unchanged."""
    return np.reshape(values, 1) if np.isscalar(values) or getattr(values, "shape", None) == () else values
