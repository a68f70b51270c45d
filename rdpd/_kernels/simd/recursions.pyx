"""The recursion m[t + 1] = omega + a * x[t] + b * m[t], for a variance or for the mean of a count.

Its parameters are log(omega + omega_offset), the fraction a / (a + b) and log(1 - persistence + LOG_OFFSET), where the
persistence is a + b. In these parameters the constraints form a box. A filtered recursion shrinks an outlying input
x[t] toward m[t], and a missing input is replaced by m[t].
"""

from libc.math cimport INFINITY, copysign, exp, fabs, sqrt

from rdpd._kernels.interfaces cimport BLOCK, Block, Predictor, allocate, release
from rdpd._kernels.simd.sums cimport fill
from rdpd._kernels.simd.vecmath cimport at_least, at_most, clip, log, unclipped_exp

import numpy as np

cdef double PERSISTENCE_OFFSET = 0.005
LOG_OFFSET = PERSISTENCE_OFFSET

# Thresholds on the standardized residual, in standard deviations.
cdef double FILTER_START = 3.0  # smaller inputs are unchanged; a count's shrinkage is maximal at FILTER_START + 1
cdef double TAPER_START = 4.0  # a variance's input stops increasing and starts to shrink toward m[t]
cdef double TAPER_END = 8.0  # a variance's shrinkage is maximal

cdef double MAX_LOG_FACTOR = 100.0  # of the covariates
cdef double MIN_SCALE_RATIO = 1e-3  # of the squared scale of a Student t variable to its variance

# Offsets of the buffers in `workspace`. The first four buffers hold each parameter's derivatives.
cdef enum:
    INPUT = 4 * BLOCK  # x[t], after any filtering
    STATE_DERIVATIVE = 5 * BLOCK  # d m[t + 1] / d m[t]
    INPUT_DERIVATIVE = 6 * BLOCK  # d INPUT / d location, or d INPUT / d LOG_FACTOR, for a fixed m[t]
    LOWER_BOUND = 7 * BLOCK  # x[t] is not filtered while LOWER_BOUND <= m[t] <= UPPER_BOUND
    UPPER_BOUND = 8 * BLOCK  # -inf if x[t] is missing
    # For a variance: three constant derivatives of the linear predictors.
    LOCATION_JACOBIAN = 9 * BLOCK
    SCALE_SHAPE_JACOBIAN = 10 * BLOCK
    SHAPE_JACOBIAN = 11 * BLOCK
    # For a count: the log and the inverse of the covariates' factor, and then each coefficient's derivatives.
    LOG_FACTOR = 9 * BLOCK
    INVERSE_FACTOR = 10 * BLOCK
    COEFFICIENT_JACOBIANS = 11 * BLOCK
    WORKSPACE_BUFFER_COUNT = 12  # without covariates
    STATE_SIZE = 5  # without covariates


cdef struct FilteredInput:
    # The value that replaces x[t], and its derivatives with respect to m[t] and to the argument of INPUT_DERIVATIVE.
    double value
    double mean_derivative
    double parameter_derivative


cdef inline FilteredInput shrink_toward_mean(
    FilteredInput x, double mean, double u, double u_mean_derivative, double u_parameter_derivative,
    double max_shrinkage,
) noexcept nogil:
    """Return `x` shrunk toward `mean` by a fraction that rises smoothly from 0 at u = 0 to `max_shrinkage` at u = 1."""
    u = at_most(at_least(u, 0.0), 1.0)
    cdef double shrinkage = max_shrinkage * u * u * (3 - 2 * u)
    cdef double u_derivative = max_shrinkage * 6 * u * (1 - u) * (mean - x.value)
    return FilteredInput(
        (1 - shrinkage) * x.value + shrinkage * mean,
        (1 - shrinkage) * x.mean_derivative + shrinkage + u_derivative * u_mean_derivative,
        (1 - shrinkage) * x.parameter_derivative + u_derivative * u_parameter_derivative,
    )


cdef class Recursion(Predictor):
    """Base class for recursions whose parameters are shift + scale * theta.

    An optional location precedes the three parameters of the recursion, and those of a subclass follow them.
    `presample_value` is the value of both x and m before the first row. A point's state holds m and its derivatives
    with respect to the four natural parameters, and then to any coefficients.
    """

    cdef const double[:, ::1] data
    cdef const double[::1] shift, scale
    cdef double presample_value, omega_offset
    cdef Py_ssize_t location_count  # 0 or 1; also the index of omega's parameter and of the linear predictor for m

    def __init__(self, data, double presample_value, double omega_offset, shift, scale, Py_ssize_t location_count):
        self.data = data
        self.presample_value = presample_value
        self.omega_offset = omega_offset
        self.shift = shift
        self.scale = scale
        self.location_count = location_count
        self.state_size = STATE_SIZE
        self.workspace_buffer_count = WORKSPACE_BUFFER_COUNT
        self.row_cost_ns = 3

    cdef void load_inputs(
        self, const double* point, Py_ssize_t start_row, Py_ssize_t row_count, double* workspace
    ) noexcept nogil:
        """Fill INPUT with the unfiltered x, and fill INPUT_DERIVATIVE, LOWER_BOUND and UPPER_BOUND."""

    cdef FilteredInput filter_input(self, Py_ssize_t row_index, const double* row_buffers, double mean) noexcept nogil:
        """Return the input of a row. `row_buffers` is the workspace, offset by the row's index in its block."""
        return FilteredInput(row_buffers[INPUT], 0, row_buffers[INPUT_DERIVATIVE])

    cdef double compute_presample_value(self, const double* point, double* coefficient_derivatives) noexcept nogil:
        """Return x and m before the first row, and fill their derivatives with respect to any coefficients."""
        return self.presample_value

    cdef inline double get_parameter(self, const double* point, Py_ssize_t index) noexcept nogil:
        return self.shift[index] + self.scale[index] * point[index]

    cdef void compute_natural_parameters(self, const double* point, double* out) noexcept nogil:
        """Fill `out` with omega, the fraction, the persistence and the location, which is 0 if there is none."""
        out[0] = exp(self.get_parameter(point, self.location_count)) - self.omega_offset
        out[1] = self.get_parameter(point, self.location_count + 1)
        out[2] = 1 + PERSISTENCE_OFFSET - exp(self.get_parameter(point, self.location_count + 2))
        out[3] = self.get_parameter(point, 0) if self.location_count else 0.0

    cdef int initialize_states(
        self, const double* points, Py_ssize_t point_count, double* states, bint requires_jacobian
    ) except -1 nogil:
        cdef double parameters[4]
        cdef double* state
        cdef double presample_value
        cdef Py_ssize_t j, k
        for j in range(point_count):
            self.compute_natural_parameters(points + j * self.dimension, parameters)
            state = states + j * self.state_size
            presample_value = self.compute_presample_value(points + j * self.dimension, state + STATE_SIZE)
            state[0] = parameters[0] + parameters[2] * presample_value
            state[1] = 1
            state[2] = 0
            state[3] = presample_value
            state[4] = 0
            for k in range(STATE_SIZE, self.state_size):
                state[k] *= parameters[2]
        return 0

    cdef void advance_state(
        self, const double* point, double* state, Py_ssize_t start_row, Py_ssize_t row_count, double* out,
        double* workspace,
    ) noexcept nogil:
        """Fill `out` with m, update state[0], and fill the buffers of `workspace` that `advance_derivatives` reads."""
        cdef double parameters[4]
        self.compute_natural_parameters(point, parameters)
        cdef double omega = parameters[0]
        cdef double a = parameters[1] * parameters[2]
        cdef double b = parameters[2] - a
        cdef double mean = state[0]
        cdef FilteredInput filtered
        cdef Py_ssize_t i = 0
        self.load_inputs(point, start_row, row_count, workspace)
        fill(workspace + STATE_DERIVATIVE, b, row_count)
        while i < row_count:
            # The bounds check is a branch rather than arithmetic, so the dependency between rows is one multiply-add.
            while i < row_count and workspace[LOWER_BOUND + i] <= mean <= workspace[UPPER_BOUND + i]:
                out[i] = mean
                mean = b * mean + (omega + a * workspace[INPUT + i])
                i += 1
            if i < row_count:
                if workspace[UPPER_BOUND + i] == -INFINITY:
                    filtered = FilteredInput(mean, 1, 0)
                else:
                    filtered = self.filter_input(start_row + i, workspace + i, at_least(mean, 1e-100))
                workspace[INPUT + i] = filtered.value
                workspace[STATE_DERIVATIVE + i] += a * filtered.mean_derivative
                workspace[INPUT_DERIVATIVE + i] = filtered.parameter_derivative
                out[i] = mean
                mean = b * mean + (omega + a * workspace[INPUT + i])
                i += 1
        state[0] = mean

    cdef void advance_derivatives(
        self, const double* parameters, double* state, Py_ssize_t row_count, const double* means, double* workspace
    ) noexcept nogil:
        """Fill the first four buffers of `workspace` with d m / d parameters, and update state[1:5]."""
        cdef double d_omega = state[1]
        cdef double d_fraction = state[2]
        cdef double d_persistence = state[3]
        cdef double d_location = state[4]
        cdef double fraction = parameters[1]
        cdef double persistence = parameters[2]
        cdef double state_derivative, innovation
        cdef Py_ssize_t i
        for i in range(row_count):
            workspace[i] = d_omega
            workspace[BLOCK + i] = d_fraction
            workspace[2 * BLOCK + i] = d_persistence
            workspace[3 * BLOCK + i] = d_location
            state_derivative = workspace[STATE_DERIVATIVE + i]
            innovation = workspace[INPUT + i] - means[i]
            d_omega = state_derivative * d_omega + 1
            d_fraction = state_derivative * d_fraction + persistence * innovation
            d_persistence = state_derivative * d_persistence + (means[i] + fraction * innovation)
            d_location = state_derivative * d_location + fraction * persistence * workspace[INPUT_DERIVATIVE + i]
        state[1] = d_omega
        state[2] = d_fraction
        state[3] = d_persistence
        state[4] = d_location

    cdef void compute_jacobian(
        self, const double* point, double* state, Py_ssize_t row_count, const double* means, double power,
        const double** jacobian, double* workspace,
    ) noexcept nogil:
        """Set `jacobian` to the derivatives of power * log(m) by any location and the recursion's parameters."""
        cdef double parameters[4]
        cdef double* eta_derivative = workspace + STATE_DERIVATIVE  # d eta / d m; reuses that buffer
        cdef double factor
        cdef Py_ssize_t i, j, k, parameter_count = 3 + self.location_count
        self.compute_natural_parameters(point, parameters)
        self.advance_derivatives(parameters, state, row_count, means, workspace)
        for i in range(row_count):
            eta_derivative[i] = power / means[i] if means[i] > 1e-100 else 0.0
        for j in range(parameter_count):
            k = (j + self.location_count) % parameter_count
            jacobian[k] = workspace + j * BLOCK
            factor = self.scale[k]  # becomes d parameters[j] / d theta[k]
            if j == 0:
                factor *= parameters[0] + self.omega_offset
            elif j == 2:
                factor *= parameters[2] - 1 - PERSISTENCE_OFFSET
            for i in range(row_count):
                workspace[j * BLOCK + i] *= factor * eta_derivative[i]

    def compute_initial_means(self, const double[:, ::1] points):
        """Return m in the first row, for each of `points`."""
        result = np.empty((points.shape[0], self.state_size))
        cdef double[:, ::1] states = result
        self.initialize_states(&points[0, 0], points.shape[0], &states[0, 0], False)
        return result[:, 0].copy()

    def advance_means(self, const double[:, ::1] points, double[::1] means, Py_ssize_t start, Py_ssize_t stop):
        """Return m for each of `points` in rows `start` to `stop`, of shape (len(points), stop - start).

        `means` holds each point's m at row `start`, and is updated in place to that at row `stop`.
        """
        result = np.empty((points.shape[0], stop - start))
        cdef double[:, ::1] out = result
        cdef double* workspace = allocate(self.workspace_buffer_count * BLOCK)
        cdef Py_ssize_t j, row_index, row_count
        with nogil:
            for j in range(points.shape[0]):
                row_index = start
                while row_index < stop:
                    row_count = min(stop - row_index, <Py_ssize_t>BLOCK)
                    self.advance_state(
                        &points[j, 0], &means[j], row_index, row_count, &out[j, row_index - start], workspace
                    )
                    row_index += BLOCK
        release(workspace)
        return result


cdef class Variance(Recursion):
    """The recursion for a variance, in which x is (y - location)^2.

    The rows of `data` are y, the maximum shrinkage, and UPPER_BOUND. The filter's thresholds are multiplied by
    `filter_scale`, so inf disables it. The linear predictors are those of the normal family, unless 1 / df of Student's
    t is a fifth parameter or is fixed at a positive `inverse_df`.
    """

    cdef double inverse_squared_filter_scale, inverse_df

    def __init__(
        self, data, double presample_value, double omega_offset, shift, scale, double filter_scale, double inverse_df
    ):
        super().__init__(data, presample_value, omega_offset, shift, scale, 1)
        self.inverse_squared_filter_scale = 1 / (filter_scale * filter_scale)
        self.inverse_df = inverse_df
        dimension = len(shift)
        predictor_count = 3 if dimension > 4 or inverse_df > 0 else 2
        self.declare_terms(
            dimension,
            [[0], range(dimension), range(4, dimension)][:predictor_count],
            [False, True, False][:predictor_count],
        )

    cdef void load_inputs(
        self, const double* point, Py_ssize_t start_row, Py_ssize_t row_count, double* workspace
    ) noexcept nogil:
        cdef const double* y = &self.data[0, start_row]
        cdef const double* upper_bound = &self.data[2, start_row]
        cdef double location = self.get_parameter(point, 0)
        cdef double residual, bound_factor = self.inverse_squared_filter_scale / (FILTER_START * FILTER_START)
        cdef Py_ssize_t i
        for i in range(row_count):
            residual = y[i] - location
            workspace[INPUT + i] = residual * residual
            workspace[INPUT_DERIVATIVE + i] = -2 * residual
            workspace[LOWER_BOUND + i] = bound_factor * residual * residual
            workspace[UPPER_BOUND + i] = upper_bound[i]

    cdef FilteredInput filter_input(self, Py_ssize_t row_index, const double* row_buffers, double mean) noexcept nogil:
        if not self.inverse_squared_filter_scale:  # `mean` is negative or NaN, outside the bounds of the parameters
            return Recursion.filter_input(self, row_index, row_buffers, mean)
        # Financial returns often reach 3 to 5 standard deviations, and a steep decrease there would make the objective
        # irregular. Therefore x / mean first saturates along a parabola, and shrinks only beyond TAPER_START.
        cdef double x = row_buffers[INPUT]
        cdef double x_derivative = row_buffers[INPUT_DERIVATIVE]
        cdef double squared_scale = 1 / self.inverse_squared_filter_scale
        cdef double ratio = at_most(x / (squared_scale * mean), 100.0)
        cdef double z = sqrt(ratio)
        cdef double width = TAPER_START * TAPER_START - FILTER_START * FILTER_START
        cdef double excess = at_most(ratio - FILTER_START * FILTER_START, width)
        cdef double derivative = 1 - excess / width  # of `capped_ratio` with respect to `ratio`
        cdef double capped_ratio = FILTER_START * FILTER_START + 0.5 * excess * (1 + derivative)
        cdef double rate = 0.5 * z / (TAPER_END - TAPER_START)  # d u / d log(x)
        cdef FilteredInput capped = FilteredInput(
            squared_scale * capped_ratio * mean,
            squared_scale * (capped_ratio - derivative * ratio),
            derivative * x_derivative,
        )
        cdef double u = (z - TAPER_START) / (TAPER_END - TAPER_START)
        return shrink_toward_mean(
            capped, mean, u, -rate / mean, rate * x_derivative / at_least(x, 1e-100), self.data[1, row_index]
        )

    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        cdef double* eta = block.eta + BLOCK  # holds m until the logs are taken
        cdef double inverse_df = self.get_parameter(point, 4) if self.dimension > 4 else self.inverse_df
        cdef double scale_ratio = at_most(at_least(1 - 2 * inverse_df, MIN_SCALE_RATIO), 1.0)
        cdef double derivative = -1 / scale_ratio if MIN_SCALE_RATIO < scale_ratio < 1 else 0.0  # of eta by 1 / df
        cdef Py_ssize_t i, row_count = block.row_count
        self.advance_state(point, state, block.start_row, row_count, eta, workspace)
        if jacobian != NULL:
            self.compute_jacobian(point, state, row_count, eta, 0.5, jacobian + 1, workspace)
            fill(workspace + LOCATION_JACOBIAN, self.scale[0], row_count)
            jacobian[0] = workspace + LOCATION_JACOBIAN
            if self.dimension > 4:
                fill(workspace + SCALE_SHAPE_JACOBIAN, self.scale[4] * derivative, row_count)
                fill(workspace + SHAPE_JACOBIAN, self.scale[4], row_count)
                jacobian[5] = workspace + SCALE_SHAPE_JACOBIAN
                jacobian[6] = workspace + SHAPE_JACOBIAN
        for i in range(row_count):
            eta[i] = 0.5 * log(scale_ratio * at_most(at_least(eta[i], 1e-100), 1e300))
        block.eta[0] = self.get_parameter(point, 0)
        if self.linear_predictor_count > 2:
            block.eta[2 * BLOCK] = inverse_df


cdef class CountMean(Recursion):
    """The recursion for the mean of a count, which is m times the factor exp(coefficients @ covariates).

    x is the count divided by that factor. The rows of `data` are the results of `build_count_columns`, and then the
    covariates. `presample_value` is divided by the mean of the first factors, weighted by `presample_weights`.
    """

    cdef const double[::1] presample_weights
    cdef double dispersion
    cdef Py_ssize_t covariate_count

    def __init__(
        self, data, double presample_value, double omega_offset, shift, scale, double dispersion, presample_weights
    ):
        super().__init__(data, presample_value, omega_offset, shift, scale, 0)
        self.dispersion = dispersion
        self.presample_weights = presample_weights
        self.covariate_count = len(shift) - 3
        self.declare_terms(len(shift), [range(len(shift))], [True])
        self.state_size += self.covariate_count
        self.workspace_buffer_count += self.covariate_count
        self.row_cost_ns += 2 + 0.2 * self.covariate_count if self.covariate_count else 0

    cdef double compute_presample_value(self, const double* point, double* coefficient_derivatives) noexcept nogil:
        if not self.covariate_count:
            return self.presample_value
        cdef double log_factor, weighted_factor, mean_factor = 0
        cdef Py_ssize_t i, j
        for j in range(self.covariate_count):
            coefficient_derivatives[j] = 0
        for i in range(self.presample_weights.shape[0]):
            log_factor = 0
            for j in range(self.covariate_count):
                log_factor += self.get_parameter(point, 3 + j) * self.data[4 + j, i]
            weighted_factor = self.presample_weights[i] * exp(clip(log_factor, MAX_LOG_FACTOR))
            mean_factor += weighted_factor
            for j in range(self.covariate_count):
                coefficient_derivatives[j] += weighted_factor * self.data[4 + j, i]
        for j in range(self.covariate_count):
            coefficient_derivatives[j] *= -self.presample_value / (mean_factor * mean_factor)
        return self.presample_value / mean_factor

    cdef void load_inputs(
        self, const double* point, Py_ssize_t start_row, Py_ssize_t row_count, double* workspace
    ) noexcept nogil:
        cdef const double* y = &self.data[0, start_row]
        cdef const double* lower_bound = &self.data[2, start_row]
        cdef const double* upper_bound = &self.data[3, start_row]
        cdef const double* covariate
        cdef double coefficient
        cdef Py_ssize_t i, j
        for i in range(row_count):
            workspace[INPUT + i] = y[i]
            workspace[INPUT_DERIVATIVE + i] = 0
            workspace[LOWER_BOUND + i] = lower_bound[i]
            workspace[UPPER_BOUND + i] = upper_bound[i]
        if not self.covariate_count:
            return
        for i in range(row_count):
            workspace[LOG_FACTOR + i] = 0
        for j in range(self.covariate_count):
            coefficient = self.get_parameter(point, 3 + j)
            covariate = &self.data[4 + j, start_row]
            for i in range(row_count):
                workspace[LOG_FACTOR + i] += coefficient * covariate[i]
        for i in range(row_count):
            workspace[LOG_FACTOR + i] = clip(workspace[LOG_FACTOR + i], MAX_LOG_FACTOR)
            workspace[INVERSE_FACTOR + i] = unclipped_exp(-workspace[LOG_FACTOR + i])
            workspace[INPUT + i] *= workspace[INVERSE_FACTOR + i]
            workspace[INPUT_DERIVATIVE + i] = -workspace[INPUT + i]
            workspace[LOWER_BOUND + i] *= workspace[INVERSE_FACTOR + i]
            workspace[UPPER_BOUND + i] *= workspace[INVERSE_FACTOR + i]

    cdef FilteredInput filter_input(self, Py_ssize_t row_index, const double* row_buffers, double mean) noexcept nogil:
        cdef double inverse_factor = row_buffers[INVERSE_FACTOR] if self.covariate_count else 1.0
        cdef FilteredInput count = filter_count(
            self.data[0, row_index], mean / inverse_factor, self.data[1, row_index], self.dispersion
        )
        cdef double value = count.value * inverse_factor
        return FilteredInput(value, count.mean_derivative, count.mean_derivative * mean - value)

    cdef void advance_coefficient_derivatives(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        """Set `jacobian` to the derivatives of eta by the coefficients, and update those of m in `state`."""
        cdef double parameters[4]
        self.compute_natural_parameters(point, parameters)
        cdef double derivative, scale, a = parameters[1] * parameters[2]
        cdef const double* means = block.eta
        cdef const double* covariate
        cdef double* out
        cdef Py_ssize_t i, j
        for j in range(self.covariate_count):
            covariate = &self.data[4 + j, block.start_row]
            out = workspace + COEFFICIENT_JACOBIANS + j * BLOCK
            derivative = state[STATE_SIZE + j]
            scale = self.scale[3 + j]
            for i in range(block.row_count):
                out[i] = derivative
                derivative *= workspace[STATE_DERIVATIVE + i]
                derivative += a * workspace[INPUT_DERIVATIVE + i] * covariate[i]
            state[STATE_SIZE + j] = derivative
            for i in range(block.row_count):
                out[i] = scale * (covariate[i] + out[i] / at_least(means[i], 1e-100))
            jacobian[j] = out

    cdef void compute_eta(
        self, const double* point, double* state, Block* block, const double** jacobian, double* workspace
    ) noexcept nogil:
        cdef double* eta = block.eta  # holds m until the logs are taken
        cdef Py_ssize_t i, row_count = block.row_count
        self.advance_state(point, state, block.start_row, row_count, eta, workspace)
        if jacobian != NULL:
            self.advance_coefficient_derivatives(point, state, block, jacobian + 3, workspace)
            self.compute_jacobian(point, state, row_count, eta, 1, jacobian, workspace)
        for i in range(row_count):
            eta[i] = log(at_most(at_least(eta[i], 1e-100), 1e300))
        if self.covariate_count:
            for i in range(row_count):
                eta[i] += workspace[LOG_FACTOR + i]


cdef inline FilteredInput filter_count(
    double count, double mean, double max_shrinkage, double dispersion
) noexcept nogil:
    """Return `count` shrunk toward `mean` according to its residual on the Anscombe scale.

    The variance of that residual is 1 + dispersion * mean, as for the negative binomial family.
    """
    cdef double sqrt_mean = sqrt(mean + 0.125)
    cdef double sd = sqrt(1 + dispersion * (mean + 0.125))
    cdef double z = 2 * (sqrt(count + 0.375) - sqrt_mean) / sd
    cdef double z_derivative = -(1 / sqrt_mean + 0.5 * z * dispersion / sd) / sd
    return shrink_toward_mean(
        FilteredInput(count, 0, 0), mean, fabs(z) - FILTER_START, copysign(1, z) * z_derivative, 0, max_shrinkage
    )


def build_count_columns(counts, max_shrinkage, double dispersion, is_missing):
    """Return `counts`, `max_shrinkage`, and the minimum and maximum mean at which each count is not shrunk."""
    # The square roots of the bounds solve the quadratic equation z^2 = FILTER_START^2, with the z of `filter_count`.
    cdef double squared_width = FILTER_START * FILTER_START / 4
    cdef double leading_coefficient = 1 - squared_width * dispersion
    constants = counts + (0.375 - squared_width)
    root_sums = np.sqrt(counts + 0.375) + np.sqrt(squared_width * (1 + dispersion * constants).clip(0))
    lower_bound = (constants.clip(0) / root_sums) ** 2 - 0.125
    upper_bound = (root_sums / leading_coefficient) ** 2 - 0.125 if leading_coefficient > 0 else np.inf
    lower_bound = np.where(max_shrinkage > 0, lower_bound, -np.inf)
    upper_bound = np.where(max_shrinkage > 0, upper_bound, np.inf)
    upper_bound[is_missing] = -np.inf
    return counts, max_shrinkage, lower_bound, upper_bound


def filter_counts(double count, const double[::1] means, double max_shrinkage, double dispersion=0):
    """Return the input that replaces `count` in a filtered recursion, for each of `means`."""
    result = np.empty(means.shape[0])
    cdef double[::1] out = result
    cdef Py_ssize_t i
    for i in range(means.shape[0]):
        out[i] = filter_count(count, means[i], max_shrinkage, dispersion).value
    return result
