"""Multivariate t variates from a NumPy bit generator, at a third of the cost of the methods of `Generator`."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport M_PI, sqrt
from libc.stdint cimport int32_t, uint64_t

from rdpd._kernels.simd.vecmath cimport at_least, log, log1p

import numpy as np


cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void* state
        uint64_t (*next_uint64)(void* state) noexcept nogil
        double (*next_double)(void* state) noexcept nogil


cdef void draw_normals(bitgen_t* bit_generator, double* out, Py_ssize_t pair_count) noexcept nogil:
    """Write `2 * pair_count` standard normal variates to `out`, by the Box-Muller transform.

    Each radius and each angle uses 32 random bits, which is sufficient for a proposal distribution.
    """
    cdef uint64_t bits
    cdef double radius, half_angle, u, sine, cosine
    cdef Py_ssize_t i
    for i in range(pair_count):
        bits = bit_generator.next_uint64(bit_generator.state)
        out[i] = <int32_t>bits
        out[pair_count + i] = <int32_t>(bits >> 32)
    for i in range(pair_count):
        radius = sqrt(-2 * log((out[i] + 2147483648.5) / 4294967296.0))
        half_angle = out[pair_count + i] * (M_PI / 4294967296.0)
        u = half_angle * half_angle
        sine = half_angle * (1 - u * (1 / 6.0 - u * (1 / 120.0 - u * (1 / 5040.0 - u * (1 / 362880.0 - u * (
            1 / 39916800.0 - u * (1 / 6227020800.0)))))))
        cosine = 1 - u * (0.5 - u * (1 / 24.0 - u * (1 / 720.0 - u * (1 / 40320.0 - u * (
            1 / 3628800.0 - u * (1 / 479001600.0 - u * (1 / 87178291200.0)))))))
        out[i] = radius * (1 - 2 * sine * sine)
        out[pair_count + i] = radius * 2 * sine * cosine


cdef void draw_gammas(
    bitgen_t* bit_generator, double shape, double* out, double* workspace, Py_ssize_t draw_count
) noexcept nogil:
    """Write `draw_count` gamma variates with `shape >= 1` to `out`, by Marsaglia and Tsang's rejection method.

    `out` and `workspace` must have length `draw_count + 1`.
    """
    cdef double x, v
    cdef double d = shape - 1 / 3.0
    cdef double c = 1 / sqrt(9 * d)
    cdef Py_ssize_t i, accepted_count
    while draw_count:
        draw_normals(bit_generator, out, (draw_count + 1) // 2)
        for i in range(draw_count):
            workspace[i] = 1 - bit_generator.next_double(bit_generator.state)
        for i in range(draw_count):
            x = out[i]
            v = 1 + c * x
            v = at_least(v * v * v, 1e-300)
            workspace[i] = 0.5 * x * x + d * (1 - v + log(v)) - log(workspace[i])  # positive if accepted
            out[i] = d * v
        accepted_count = 0
        for i in range(draw_count):  # branch-free compaction
            out[accepted_count] = out[i]
            accepted_count += workspace[i] > 0 and out[i] > 1e-290
        out += accepted_count
        draw_count -= accepted_count


def draw_student_t(rng, Py_ssize_t draw_count, const double[::1] center, double df, bint is_normal):
    """Return `draw_count` t variates with an identity scale matrix, and `log1p(norm(x - center)**2 / df)` of each.

    If `is_normal`, the variates are normal, which approximates a very large `df`.
    """
    cdef Py_ssize_t i, j
    cdef Py_ssize_t d = center.shape[0]
    point_buffer = np.empty(draw_count * d + 1)
    scalar_buffer = np.empty((2, draw_count + 1))
    cdef double[::1] z = point_buffer
    cdef double[::1] scales = scalar_buffer[0]
    cdef double[::1] distances = scalar_buffer[1]
    cdef double offset, squared_norm
    cdef bitgen_t* bit_generator = <bitgen_t*>PyCapsule_GetPointer(rng.bit_generator.capsule, "BitGenerator")
    with rng.bit_generator.lock, nogil:
        draw_normals(bit_generator, &z[0], (draw_count * d + 1) // 2)
        if not is_normal:
            draw_gammas(bit_generator, df / 2, &scales[0], &distances[0], draw_count)
        for i in range(draw_count):
            scales[i] = 1.0 if is_normal else sqrt(df / 2 / scales[i])
        for i in range(draw_count):
            squared_norm = 0
            for j in range(d):
                offset = z[i * d + j] * scales[i]
                z[i * d + j] = center[j] + offset
                squared_norm += offset * offset
            distances[i] = squared_norm
        for i in range(draw_count):
            distances[i] = log1p(distances[i] * (1 / df))
    return point_buffer[:draw_count * d].reshape(draw_count, d), scalar_buffer[1, :draw_count]
