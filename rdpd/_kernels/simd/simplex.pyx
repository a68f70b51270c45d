"""The simplex method for the check loss, with steepest-edge pricing and long steps across many breakpoints."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport fabs, sqrt

from rdpd._kernels.interfaces cimport BLOCK, PAD
from rdpd._kernels.simd.sums cimport add_dots, combine

import numpy as np

# A row whose fitted value changes by less than this per unit step is parallel to the edge, up to rounding error.
cdef double PIVOT_TOLERANCE = 1e-11


cdef enum PivotStatus:
    PIVOTED
    OPTIMAL
    UNBOUNDED


cdef struct Breakpoint:
    double step  # at which the row's residual changes sign
    double slope_increment  # of the loss along the edge
    Py_ssize_t row


cdef Py_ssize_t partition_breakpoints(
    Breakpoint* breakpoints, Py_ssize_t breakpoint_count, double required_increment
) noexcept nogil:
    """Find by quickselect the first breakpoint at which the cumulative slope increment reaches `required_increment`.

    Move all earlier breakpoints in front of it. Return its index, or `breakpoint_count` if there is none.
    """
    cdef Py_ssize_t i, middle, boundary
    cdef Py_ssize_t low = 0
    cdef Py_ssize_t high = breakpoint_count
    cdef double total
    cdef bint is_before_pivot
    cdef Breakpoint pivot, item
    while low < high:
        middle = low + (high - low) // 2
        pivot = breakpoints[middle]
        breakpoints[middle] = breakpoints[high - 1]
        boundary = low
        total = 0
        # This loop uses arithmetic on booleans, because branches would be mispredicted half of the time.
        for i in range(low, high - 1):
            item = breakpoints[i]
            is_before_pivot = (item.step < pivot.step) | ((item.step == pivot.step) & (item.row < pivot.row))
            breakpoints[i] = breakpoints[boundary]
            breakpoints[boundary] = item
            total += is_before_pivot * item.slope_increment
            boundary += is_before_pivot
        breakpoints[high - 1] = breakpoints[boundary]
        breakpoints[boundary] = pivot
        if total >= required_increment:
            high = boundary
        elif total + pivot.slope_increment >= required_increment:
            return boundary
        else:
            required_increment = required_increment - total - pivot.slope_increment
            low = boundary + 1
    return low


def compute_negative_gradient(
    const double[:, ::1] columns, const double[::1] t, const double[::1] weights, double tau,
    const double[::1] coefficients,
):
    """Return the negative gradient of the weighted check loss at `coefficients`. Per-row arrays must be padded."""
    cdef Py_ssize_t i, block_size
    cdef Py_ssize_t start = 0
    cdef Py_ssize_t p = columns.shape[0]
    cdef Py_ssize_t padded_size = weights.shape[0]
    if padded_size % PAD or min(columns.shape[1], t.shape[0]) < padded_size:
        raise ValueError(
            f"columns, t and weights must be padded to a common multiple of {<int>PAD}; "
            f"got lengths {columns.shape[1]}, {t.shape[0]} and {padded_size}."
        )
    if coefficients.shape[0] != p:
        raise ValueError(f"coefficients must have length len(columns) = {p}; got {coefficients.shape[0]}.")
    result = np.zeros(p)
    cdef double[::1] out = result
    cdef size_t[::1] column_addresses = np.empty(p, np.uintp)
    cdef const double** block_columns = <const double**>&column_addresses[0]
    cdef double workspace[BLOCK]
    with nogil:
        while start < padded_size:
            block_size = min(<Py_ssize_t>BLOCK, padded_size - start)
            for i in range(p):
                block_columns[i] = &columns[i, start]
            combine(workspace, 0, &coefficients[0], block_columns, 0, p, block_size)
            for i in range(block_size):
                workspace[i] = weights[start + i] * (tau if t[start + i] > workspace[i] else tau - 1)
            add_dots(&out[0], workspace, block_columns, p, block_size)
            start += block_size
    return result


cdef class Simplex:
    """Minimizes `sum(weights * check(residuals - step @ columns)) - linear_term @ step`, starting from `step` = 0.

    `basis` holds row indices. It starts with artificial rows of weight 0 along the coordinate axes, marked -1, so that
    any point is a valid initial point and unidentified directions remain unchanged. Per-row arrays must be padded.
    `residuals` is overwritten.
    """

    cdef const double[:, ::1] columns
    cdef const double[::1] weights
    cdef double[::1] residuals
    cdef double[::1] signs  # by row: 1 above the fit, -1 below it, and 0 in the basis
    cdef double[::1] negative_gradient  # of the objective, excluding the basis rows
    cdef double[:, ::1] edges  # edge j raises the fitted value by 1 at basis row j, and by 0 at the other basis rows
    cdef double[::1] direction
    cdef double[::1] fitted_slopes  # by row: the derivative of the fitted value along `direction`
    cdef size_t[::1] column_addresses
    cdef unsigned char[::1] breakpoint_buffer
    cdef double tau, tolerance
    cdef Py_ssize_t p, row_count, padded_size
    cdef readonly object step, basis
    cdef double[::1] step_view
    cdef Py_ssize_t[::1] basis_view

    def __init__(self, columns, residuals, weights, Py_ssize_t row_count, double tau, linear_term, double tolerance):
        self.columns = columns
        self.residuals = residuals
        self.weights = weights
        self.p = len(columns)
        self.row_count = row_count
        self.padded_size = (row_count + PAD - 1) // PAD * PAD
        self.tau = tau
        self.tolerance = tolerance
        if min(self.columns.shape[1], len(residuals), len(weights)) < self.padded_size:
            raise ValueError(
                f"columns, residuals and weights must be padded to length {self.padded_size}; "
                f"got {self.columns.shape[1]}, {len(residuals)} and {len(weights)}."
            )
        is_positive = residuals > 0
        self.signs = np.where(is_positive, 1.0, -1.0)
        self.negative_gradient = linear_term + columns @ (weights * (is_positive + (tau - 1)))
        self.step = np.zeros(self.p)
        self.step_view = self.step
        self.basis = np.full(self.p, -1, np.intp)
        self.basis_view = self.basis
        self.edges = np.eye(self.p)
        self.direction = np.empty(self.p)
        self.fitted_slopes = np.empty(len(weights))
        self.breakpoint_buffer = np.empty((row_count + 1) * sizeof(Breakpoint), np.uint8)
        self.column_addresses = np.empty(self.p, np.uintp)
        cdef Py_ssize_t j
        for j in range(self.p):
            self.column_addresses[j] = <size_t>&self.columns[j, 0]

    def solve(self):
        """Return True at a minimum, and False if the objective is unbounded or the limit on pivots is reached."""
        cdef PivotStatus status
        for _ in range(2000 + 200 * self.p):
            PyErr_CheckSignals()
            with nogil:
                status = self.perform_pivot()
            if status != PIVOTED:
                return status == OPTIMAL
        return False

    cdef void set_sign(self, Py_ssize_t row, double sign) noexcept nogil:
        """Set `signs[row]` and update `negative_gradient`."""
        cdef double old_sign = self.signs[row]
        cdef double change = self.weights[row] * (
            0.5 * (sign - old_sign) + (self.tau - 0.5) * (fabs(sign) - fabs(old_sign))
        )
        cdef Py_ssize_t j
        self.signs[row] = sign
        for j in range(self.p):
            self.negative_gradient[j] += change * self.columns[j, row]

    cdef Py_ssize_t select_steepest_edge(self, double* sign, double* descent_rate) noexcept nogil:
        """Return the index of the edge of steepest descent, or -1 if no descent rate exceeds `tolerance`.

        Write the edge's orientation to `sign`, its rate to `descent_rate`, and its unit vector to `direction`.
        """
        cdef Py_ssize_t j, k
        cdef Py_ssize_t best_edge = -1
        cdef double projection, squared_norm, norm, weight, rate
        cdef double best_norm = 1
        descent_rate[0] = 0
        for j in range(self.p):
            projection = 0
            squared_norm = 0
            for k in range(self.p):
                projection += self.negative_gradient[k] * self.edges[j, k]
                squared_norm += self.edges[j, k] * self.edges[j, k]
            weight = 0 if self.basis_view[j] < 0 else self.weights[self.basis_view[j]]
            norm = sqrt(squared_norm)
            rate = (projection - weight * (1 - self.tau) if projection > 0 else -projection - weight * self.tau) / norm
            if rate > max(descent_rate[0], self.tolerance):
                best_edge = j
                best_norm = norm
                descent_rate[0] = rate
                sign[0] = 1 if projection > 0 else -1
        if best_edge >= 0:
            for k in range(self.p):
                self.direction[k] = sign[0] * self.edges[best_edge, k] / best_norm
        return best_edge

    cdef PivotStatus perform_pivot(self) noexcept nogil:
        """Minimize the objective along the steepest edge, and exchange one row of the basis."""
        cdef double descent_rate, slope, step_length
        cdef double sign = 0
        cdef Py_ssize_t i, row, crossed_count
        cdef Py_ssize_t breakpoint_count = 0
        cdef Py_ssize_t edge = self.select_steepest_edge(&sign, &descent_rate)
        if edge < 0:
            return OPTIMAL
        cdef Breakpoint* breakpoints = <Breakpoint*>&self.breakpoint_buffer[0]
        cdef double* fitted_slopes = &self.fitted_slopes[0]
        cdef double* residuals = &self.residuals[0]
        combine(
            fitted_slopes, 0, &self.direction[0], <const double**>&self.column_addresses[0], 0, self.p, self.padded_size
        )
        for i in range(self.row_count):  # branch-free selection of the rows whose residual moves toward 0
            breakpoints[breakpoint_count].row = i
            breakpoint_count += self.signs[i] * fitted_slopes[i] > PIVOT_TOLERANCE
        for i in range(breakpoint_count):
            row = breakpoints[i].row
            slope = fitted_slopes[row]
            breakpoints[i].step = residuals[row] / slope
            breakpoints[i].slope_increment = self.weights[row] * fabs(slope)
        crossed_count = partition_breakpoints(breakpoints, breakpoint_count, descent_rate - 0.5 * self.tolerance)
        if crossed_count == breakpoint_count:
            return UNBOUNDED
        step_length = breakpoints[crossed_count].step
        for i in range(self.row_count):
            residuals[i] -= step_length * fitted_slopes[i]
        for i in range(self.p):
            self.step_view[i] += step_length * self.direction[i]
        for i in range(crossed_count):
            self.set_sign(breakpoints[i].row, -self.signs[breakpoints[i].row])
        if self.basis_view[edge] >= 0:
            self.set_sign(self.basis_view[edge], -sign)
        self.replace_basis_row(edge, breakpoints[crossed_count].row)
        return PIVOTED

    cdef void replace_basis_row(self, Py_ssize_t edge, Py_ssize_t row) noexcept nogil:
        """Set `basis[edge]` to `row` and update `edges`. This overwrites `direction`."""
        cdef Py_ssize_t j, k
        cdef double projection
        self.set_sign(row, 0)
        self.basis_view[edge] = row
        for k in range(self.p):
            self.edges[edge, k] = self.direction[k] / self.fitted_slopes[row]
            self.direction[k] = self.columns[k, row]
        for j in range(self.p):
            if j == edge:
                continue
            projection = 0
            for k in range(self.p):
                projection += self.direction[k] * self.edges[j, k]
            for k in range(self.p):
                self.edges[j, k] -= projection * self.edges[edge, k]
