cdef inline double evaluate_spline(const double* c, double t) noexcept nogil:
    """Return the uniform cubic B-spline with coefficients c[0:4] at fraction `t` of the cell from c[1] to c[2]."""
    return (1.0 / 6) * (
        c[0] + 4 * c[1] + c[2] + t * (3 * (c[2] - c[0]) + t * (3 * (c[0] + c[2]) - 6 * c[1] + t * (
            c[3] - c[0] + 3 * (c[1] - c[2]))))
    )


cdef inline double evaluate_spline_derivative(const double* c, double t) noexcept nogil:
    return 0.5 * (c[2] - c[0] + t * (2 * (c[0] + c[2]) - 4 * c[1] + t * (c[3] - c[0] + 3 * (c[1] - c[2]))))


cdef inline double clip_to_grid(double position, Py_ssize_t coefficient_count) noexcept nogil:
    """Return the nearest position whose cell has one coefficient before it and two after it. NaN maps to 1."""
    return at_most(position if position > 1 else 1.0, coefficient_count - 2.000001)


cdef class TabulatedFamily(Family):
    """A family whose integral is a sum. Its log is interpolated by a spline, so the cost is independent of the mean.

    `table` holds the spline coefficients. Column j corresponds to linear predictor 0 at grid_start + j / grid_density.
    If `table` has several rows, they correspond to a second variable. A position is a fractional index into `table`.

    Scratch buffer 0 holds each data row's column position, buffers 1 to 4 its coefficients, and buffers 6 and 7 an
    interpolated row of `table`. Buffer 5 is free for subclasses.
    """

    cdef const double[:, ::1] table
    cdef double grid_start, grid_density

    def __init__(self, double alpha, table=None, double grid_start=0, double grid_density=0):
        self.alpha = alpha
        self.linear_predictor_count = 1
        self.scratch_buffer_count = 8
        self.block_cost_ns = 4 * BLOCK
        self.table = table
        self.grid_start = grid_start
        self.grid_density = grid_density
        if table is not None and len(table) > 1 and self.table.shape[1] > 2 * BLOCK:
            raise ValueError(
                f"table must have at most {2 * BLOCK} columns if it has several rows; got {self.table.shape[1]}."
            )

    cdef void gather_coefficients(self, Block* block, const double* table_row) noexcept nogil:
        """Copy the four coefficients for each column position from `table_row` to scratch buffers 1 to 4."""
        cdef const double* positions = block.scratch
        cdef double* coefficients = block.scratch + BLOCK
        cdef Py_ssize_t i, j
        for i in range(block.row_count):
            for j in range(4):
                coefficients[j * BLOCK + i] = table_row[<int>positions[i] - 1 + j]

    cdef void interpolate_table_row(
        self, double* out, double row_position, Py_ssize_t start, Py_ssize_t stop, bint is_derivative
    ) noexcept nogil:
        """Fill out[start:stop] with the coefficients at `row_position`.

        If `is_derivative`, fill it with their derivatives with respect to `row_position`, which are 0 outside the grid.
        """
        cdef double position = clip_to_grid(row_position, self.table.shape[0])
        cdef double fraction = position - <int>position
        cdef double clip_derivative = 1.0 if position == row_position else 0.0
        cdef const double* first_row = &self.table[<int>position - 1, 0]
        cdef double cell[4]
        cdef Py_ssize_t j, k, column_count = self.table.shape[1]
        for j in range(start, stop):
            for k in range(4):
                cell[k] = first_row[k * column_count + j]
            if is_derivative:
                out[j] = evaluate_spline_derivative(cell, fraction) * clip_derivative
            else:
                out[j] = evaluate_spline(cell, fraction)

    cdef void gather_interpolated_coefficients(
        self, Block* block, const double* row_positions, bint is_derivative
    ) noexcept nogil:
        """Fill scratch buffers 1 to 4 as `gather_coefficients` does, from `table` interpolated at `row_positions`."""
        cdef const double* positions = block.scratch
        cdef double* table_row = block.scratch + 6 * BLOCK
        cdef int min_column = <int>positions[0]
        cdef int max_column = min_column
        cdef Py_ssize_t i, j, mismatch_count = 0
        for i in range(block.row_count):
            min_column = min(min_column, <int>positions[i])
            max_column = max(max_column, <int>positions[i])
            mismatch_count += row_positions[i] != row_positions[0]
        if mismatch_count == 0:  # as with a constant dispersion or a constant number of trials
            self.interpolate_table_row(table_row, row_positions[0], min_column - 1, max_column + 3, is_derivative)
            self.gather_coefficients(block, table_row)
            return
        for i in range(block.row_count):
            self.interpolate_table_row(
                table_row, row_positions[i], <int>positions[i] - 1, <int>positions[i] + 3, is_derivative
            )
            for j in range(4):
                block.scratch[(1 + j) * BLOCK + i] = table_row[<int>positions[i] - 1 + j]

    cdef void interpolate_integral(
        self, Block* block, const double* x, const double* row_positions, double* row_derivative
    ) noexcept nogil:
        """Fill `block.integral`, and `block.integral_score` with its derivative with respect to `x`.

        `row_positions` is NULL if `table` has one row. Unless `row_derivative` is NULL, fill it with the derivative
        with respect to `row_positions`.
        """
        cdef double* positions = block.scratch
        cdef double* coefficients = block.scratch + BLOCK
        cdef double* out = block.integral
        cdef double* score = block.integral_score
        cdef double cell[4]
        cdef double fraction
        cdef double grid_start = self.grid_start
        cdef double grid_density = self.grid_density
        cdef Py_ssize_t column_count = self.table.shape[1]
        cdef Py_ssize_t i, j, row_count = block.row_count
        for i in range(row_count):
            positions[i] = clip_to_grid((x[i] - grid_start) * grid_density, column_count)
        if row_positions == NULL:
            self.gather_coefficients(block, &self.table[0, 0])
        else:
            self.gather_interpolated_coefficients(block, row_positions, False)
        for i in range(row_count):
            for j in range(4):
                cell[j] = coefficients[j * BLOCK + i]
            fraction = positions[i] - <int>positions[i]
            # Outside the grid, the log integral is extrapolated linearly.
            score[i] = evaluate_spline_derivative(cell, fraction)
            out[i] = evaluate_spline(cell, fraction) + score[i] * ((x[i] - grid_start) * grid_density - positions[i])
        for i in range(row_count):
            out[i] = exp(at_most(out[i], 0.0))
            score[i] *= grid_density * out[i]
        if row_derivative != NULL:
            self.gather_interpolated_coefficients(block, row_positions, True)
            for i in range(row_count):
                for j in range(4):
                    cell[j] = coefficients[j * BLOCK + i]
                row_derivative[i] = out[i] * evaluate_spline(cell, positions[i] - <int>positions[i])


cdef class Poisson(TabulatedFamily):
    """The Poisson family. The linear predictor is the log mean.

    The response columns are y, log y (0 at y = 0) and the saturated log density, which is that at a mean of y.
    """

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef const double* y = block.y
        cdef const double* log_y = y + block.y_stride
        cdef const double* saturated = log_y + block.y_stride
        cdef const double* eta = block.eta
        cdef double* out = block.log_density
        cdef double* score = block.score
        cdef double log_ratio
        cdef Py_ssize_t i
        # Computing the difference from the saturated log density avoids cancellation between terms of order y log y.
        for i in range(block.row_count):
            log_ratio = at_most(eta[i] - log_y[i], 200.0)
            score[i] = -y[i] * expm1(log_ratio) if y[i] > 0 else -exp(log_ratio)
            out[i] = y[i] * log_ratio + score[i] + saturated[i]
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        self.interpolate_integral(block, block.eta, NULL, NULL)
        return 0


cdef class Binomial(TabulatedFamily):
    """The binomial family. The linear predictor is the log odds.

    The response columns are the successes, the failures, the log of each as a fraction of the trials, the saturated log
    density (that at those fractions), and the row position in `table` of the number of trials.
    """

    def __init__(self, double alpha, *table_arguments):
        super().__init__(alpha, *table_arguments)
        self.location_predictor_count = -1

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef const double* successes = block.y
        cdef const double* failures = block.y + block.y_stride
        cdef const double* log_success_fraction = block.y + 2 * block.y_stride
        cdef const double* log_failure_fraction = block.y + 3 * block.y_stride
        cdef const double* saturated = block.y + 4 * block.y_stride
        cdef const double* eta = block.eta
        cdef double* out = block.log_density
        cdef double* odds = block.scratch  # of the less probable outcome
        cdef double log_normalizer, numerator
        cdef Py_ssize_t i
        for i in range(block.row_count):
            odds[i] = exp(-fabs(eta[i]))
        for i in range(block.row_count):
            log_normalizer = log1p(odds[i])
            out[i] = (
                successes[i] * (at_most(eta[i], 0.0) - log_normalizer - log_success_fraction[i])
                + failures[i] * (at_most(-eta[i], 0.0) - log_normalizer - log_failure_fraction[i]) + saturated[i]
            )
        if block.requires_score:
            for i in range(block.row_count):
                numerator = successes[i] * odds[i] - failures[i] if eta[i] > 0 else successes[i] - failures[i] * odds[i]
                block.score[i] = numerator / (1 + odds[i])
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef double* absolute_eta = block.scratch + 5 * BLOCK
        cdef Py_ssize_t i
        for i in range(block.row_count):
            absolute_eta[i] = fabs(block.eta[i])
        self.interpolate_integral(block, absolute_eta, block.y + 5 * block.y_stride, NULL)
        for i in range(block.row_count):
            block.integral_score[i] *= copysign(1, block.eta[i])
        return 0


cdef double MIN_DISPERSION = 1e-7


cdef class NegativeBinomial(TabulatedFamily):
    """The negative binomial family. The linear predictors are the log mean and the dispersion 1 / n.

    The dispersion is clipped below at MIN_DISPERSION. The response columns are those of `Poisson`. The rows of `table`
    correspond to the log dispersion, on the same grid as its columns.
    """

    def __init__(self, double alpha, *table_arguments):
        super().__init__(alpha, *table_arguments)
        self.linear_predictor_count = 2

    cdef int compute_log_density(self, Block* block) except -1 nogil:
        cdef const double* y = block.y
        cdef const double* log_y = y + block.y_stride
        cdef const double* saturated = log_y + block.y_stride
        cdef const double* eta = block.eta
        cdef double* out = block.log_density
        cdef double* score = block.score
        cdef double* n = block.scratch
        cdef double* n_term = block.scratch + BLOCK  # the term of the log density, then of the score, in n alone
        cdef double* mean = block.scratch + 2 * BLOCK
        cdef double* log_ratio = block.scratch + 3 * BLOCK
        cdef double ratio, relative_difference
        cdef Py_ssize_t i
        for i in range(count_distinct_rows(block, 1)):
            n[i] = 1 / at_least(eta[BLOCK + i], MIN_DISPERSION)
            n_term[i] = stirling_error(n[i])
        broadcast_if_constant(block, 1, n)
        broadcast_if_constant(block, 1, n_term)
        for i in range(block.row_count):
            mean[i] = exp(clip(eta[i], 200.0))
        for i in range(block.row_count):
            ratio = (n[i] + mean[i]) / (n[i] + y[i])
            relative_difference = (mean[i] - y[i]) / (n[i] + y[i])
            log_ratio[i] = log(ratio) + ((relative_difference - (ratio - 1)) / ratio if ratio > 0.5 else 0.0)
        for i in range(block.row_count):
            out[i] = stirling_error(y[i] + n[i]) - n_term[i] - 0.5 * log1p(y[i] / n[i])
        for i in range(block.row_count):
            out[i] += saturated[i] + y[i] * (at_most(eta[i], 200.0) - log_y[i]) - (y[i] + n[i]) * log_ratio[i]
        if not block.requires_score:
            return 0
        for i in range(count_distinct_rows(block, 1)):
            n_term[i] = log_minus_digamma(n[i])
        broadcast_if_constant(block, 1, n_term)
        for i in range(block.row_count):
            score[BLOCK + i] = log_minus_digamma(y[i] + n[i]) - n_term[i] + log_ratio[i]
        for i in range(block.row_count):
            relative_difference = (y[i] - mean[i]) / (n[i] + mean[i])
            score[i] = n[i] * relative_difference
            score[BLOCK + i] = (n[i] * n[i] if eta[BLOCK + i] > MIN_DISPERSION else 0.0) * (
                score[BLOCK + i] + relative_difference
            )
        return 0

    cdef int compute_integral(self, Block* block) except -1 nogil:
        cdef const double* dispersion = block.eta + BLOCK
        cdef double* row_positions = block.scratch + 5 * BLOCK
        cdef double* dispersion_score = block.integral_score + BLOCK
        cdef Py_ssize_t i
        for i in range(count_distinct_rows(block, 1)):
            row_positions[i] = (log(at_least(dispersion[i], MIN_DISPERSION)) - self.grid_start) * self.grid_density
        broadcast_if_constant(block, 1, row_positions)
        self.interpolate_integral(block, block.eta, row_positions, dispersion_score if block.requires_score else NULL)
        if block.requires_score:
            for i in range(block.row_count):
                dispersion_score[i] *= self.grid_density / dispersion[i] if dispersion[i] > MIN_DISPERSION else 0.0
        return 0
