"""Array types, the padded layout in which the kernels read per-row data, and deterministic subsampling of rows."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdpd._kernels.interfaces import PADDING, allocate_aligned
from rdpd._kernels.simd.design import sample_strata

Array = NDArray[Any]
HASH_BLOCK_ROWS = 1024  # keeps the temporaries in cache


def allocate_padded_matrix(column_count: int, row_count: int) -> Array:
    """Return uninitialized storage for `column_count` columns of data, each stored as one padded array row."""
    length = -(-row_count // PADDING) * PADDING
    # Columns a multiple of 1 KiB apart would compete for the same cache sets.
    return allocate_aligned(column_count, length if length % 128 else length + PADDING)


def pad_columns(*columns: Array) -> Array:
    """Return `columns` as a padded matrix. The padding repeats the last value, so it is inside a family's support."""
    row_count = len(columns[0])
    matrix = allocate_padded_matrix(len(columns), row_count)
    for padded, column in zip(matrix, columns):
        padded[:row_count] = column
        padded[row_count:] = column[-1]
    return matrix


def pad_weights(weights: Array | float, row_count: int) -> Array:
    """Return `weights` for `row_count` rows as a vector padded with zeros."""
    padded = allocate_padded_matrix(1, row_count)[0]
    padded[:row_count] = weights
    padded[row_count:] = 0
    return padded


def select_stratified_indices(row_count: int, max_count: int) -> Array:
    """Return up to `max_count` deterministic row indices, stratified but aperiodic, since the data may be periodic."""
    return np.arange(row_count) if row_count <= max_count else sample_strata(row_count, max_count)


@functools.cache
def _get_hash_multipliers(column_count: int) -> Array:
    return np.random.SeedSequence(0).generate_state(column_count, np.uint64) | np.uint64(1)


def hash_rows(X: Array, y: Array) -> Array:
    """Return a 64-bit hash of each row's values. It uses integer sums, which don't depend on the order of summation."""
    multipliers = _get_hash_multipliers(X.shape[1] + 1)
    hashes = np.zeros(len(y), np.uint64)
    for start in range(0, len(y), HASH_BLOCK_ROWS):
        block = slice(start, start + HASH_BLOCK_ROWS)
        for values, factors in (y[block, None], multipliers[:1]), (X[block], multipliers[1:]):
            bits = (values + 0.0).view(np.uint64)  # -0 becomes 0
            bits ^= bits >> np.uint64(32)  # round numbers differ only in their high bits, which a product would lose
            hashes[block] += np.einsum("ij,j->i", bits, factors)
    return hashes


def select_by_hash(X: Array, y: Array, max_count: int, weights: Array | None = None) -> Array:
    """Return the indices of up to `max_count` rows of positive weight. Their values don't depend on the row order."""
    indices = np.arange(len(y)) if weights is None else np.flatnonzero(weights)
    if len(indices) <= max_count:
        return indices
    # Evenly spaced ranks sample equal rows in proportion to their number.
    return indices[hash_rows(X, y)[indices].argsort()[select_stratified_indices(len(indices), max_count)]]
