"""Box-constrained, damped Newton maximization with a trust radius."""

from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs, isfinite, sqrt
from scipy.linalg.cython_lapack cimport dposv

import numpy as np


cdef bint solve_newton_step(
    const double[:, ::1] hessian, const double[::1] gradient, const unsigned char[::1] is_fixed, double damping,
    double[:, ::1] workspace, double[::1] step,
) noexcept:
    """Write to `step` the damped Newton step over the coordinates where `is_fixed` is false.

    Return whether the damped `hessian` is positive definite over those coordinates.
    """
    cdef int i, j, info
    cdef int one = 1
    cdef int d = gradient.shape[0]
    for i in range(d):
        for j in range(d):
            workspace[i, j] = 0 if is_fixed[i] or is_fixed[j] else hessian[i, j]
        workspace[i, i] += 1 if is_fixed[i] else damping + 1e-13 * fabs(hessian[i, i]) + 1e-300
        step[i] = 0 if is_fixed[i] else gradient[i]
    dposv(b"U", &d, &one, &workspace[0, 0], &d, &step[0], &d, &info)
    return info == 0


cdef double compute_norm(const double[::1] x) noexcept:
    cdef double total = 0
    cdef Py_ssize_t i
    for i in range(x.shape[0]):
        total += x[i] * x[i]
    return sqrt(total)


def maximize_newton(
    compute_curvature, initial_point, const double[::1] lower, const double[::1] upper,
    double tolerance=1e-6, int max_iterations=200, double gain_tolerance=INFINITY, compute_gradients=None,
):
    """Find the local maximum nearest `initial_point` between `lower` and `upper`.

    The coordinates must be scaled so that 1 is a suitable initial trust radius. `compute_curvature(point)` returns
    the value, the gradient and the negative Hessian. The iteration ends by taking, without evaluating it, the first
    step whose norm is below `tolerance` and whose predicted gain is below `gain_tolerance`.

    If `compute_gradients`, the method of a Density, is given, the last Hessian is reused near the maximum, which is
    cheaper for many rows.

    Return the point, its value and whether the iteration converged.
    """
    cdef Py_ssize_t i
    cdef Py_ssize_t d = lower.shape[0]
    cdef double[::1] point = np.array(initial_point, np.float64)
    cdef double[::1] step = np.empty(d)
    cdef double[::1] candidate
    cdef double[:, ::1] workspace = np.empty((d, d))
    cdef unsigned char[::1] is_fixed = np.empty(d, np.uint8)  # at a bound, with the gradient pointing outward
    cdef const double[::1] gradient
    cdef const double[:, ::1] hessian
    cdef double value, damping, gain, squared_norm, gradient_norm, step_norm, tolerance_factor
    cdef double previous_step_norm = INFINITY
    cdef double trust_radius = 1
    cdef bint is_hessian_stale = False
    for i in range(d):
        point[i] = min(max(point[i], lower[i]), upper[i])
    value, gradient, hessian = compute_curvature(point.base)
    for _ in range(max_iterations):
        PyErr_CheckSignals()
        squared_norm = 0
        for i in range(d):
            is_fixed[i] = (point[i] <= lower[i] and gradient[i] < 0) or (point[i] >= upper[i] and gradient[i] >= 0)
            squared_norm += 0 if is_fixed[i] else gradient[i] * gradient[i]
        gradient_norm = sqrt(squared_norm)
        if gradient_norm == 0 or not isfinite(gradient_norm + value):
            return point.base, value, gradient_norm == 0 and isfinite(value)

        # The trust radius keeps the iteration out of the region of attraction of another local maximum.
        damping = 0
        while not (
            solve_newton_step(hessian, gradient, is_fixed, damping, workspace, step)
            and compute_norm(step) <= trust_radius
        ):
            damping = 4 * damping if damping else 0.1 * gradient_norm / trust_radius
            if not isfinite(damping):
                return point.base, value, False
        step_norm = compute_norm(step)
        candidate = np.empty(d)
        gain = 0
        for i in range(d):
            candidate[i] = min(max(point[i] + step[i], lower[i]), upper[i])
            gain += 0.5 * gradient[i] * (candidate[i] - point[i])

        # A step with a current Hessian squares the error; one with a stale Hessian only divides it by about 100.
        tolerance_factor = 0.01 if is_hessian_stale else 1
        if (
            not damping
            and step_norm < tolerance_factor * tolerance
            and gain < tolerance_factor * tolerance_factor * gain_tolerance
        ):
            return candidate.base, value + gain, True
        if step_norm < 1e-12 or 0 <= gain < 1e-14:
            return candidate.base, value + gain, True

        if (
            compute_gradients is not None
            and not damping
            and step_norm < (0.1 * previous_step_norm if is_hessian_stale else 0.03)
        ):
            values, gradients = compute_gradients(candidate.base[None])
            if values[0] >= value - 1e-13 * fabs(value):
                point = candidate
                value = values[0]
                gradient = gradients[0]
                is_hessian_stale = True
                previous_step_norm = step_norm
                continue
        curvature = compute_curvature(candidate.base)
        if curvature[0] >= value - 1e-13 * fabs(value):
            point = candidate
            value, gradient, hessian = curvature
            is_hessian_stale = False
            trust_radius = max(trust_radius, 1.5 * step_norm)
        else:
            trust_radius = 0.25 * step_norm
    return point.base, value, False
