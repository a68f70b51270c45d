# Linear algebra on blocks of rows. Lengths are multiples of PAD, and every sum has a fixed order.

from rdpd._kernels.interfaces cimport BLOCK
from rdpd._kernels.simd.vector cimport WIDTH, ZERO, Vector, pin_to_register, sum_lanes


cdef inline void fill(double* out, double value, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        out[i] = value


cdef inline void multiply(double* out, const double* a, const double* b, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length // WIDTH):
        (<Vector*>out)[i] = (<const Vector*>a)[i] * (<const Vector*>b)[i]


cdef inline double compute_sum(const double* x, Py_ssize_t length) noexcept nogil:
    cdef Vector total = ZERO
    cdef Py_ssize_t i
    for i in range(length // WIDTH):
        total += (<const Vector*>x)[i]
    return sum_lanes(total)


cdef inline double dot(const double* x, const double* y, Py_ssize_t length) noexcept nogil:
    cdef const Vector* a = <const Vector*>x
    cdef const Vector* b = <const Vector*>y
    cdef Vector s0 = ZERO
    cdef Vector s1 = ZERO
    cdef Py_ssize_t i
    for i in range(0, length // WIDTH, 2):
        s0 += a[i] * b[i]
        s1 += a[i + 1] * b[i + 1]
    return sum_lanes(s0 + s1)


cdef inline void add_dots(
    double* out, const double* weights, const double** columns, Py_ssize_t column_count, Py_ssize_t length
) noexcept nogil:
    """Add the inner product of `weights` and columns[t] to out[t], for each t < column_count."""
    cdef const Vector* x = <const Vector*>weights
    cdef const Vector** c = <const Vector**>columns
    cdef Vector a0, a1, a2, a3, b0, b1, b2, b3
    cdef Py_ssize_t i, t = 0
    while t + 4 <= column_count:
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = ZERO
        for i in range(0, length // WIDTH, 2):
            a0 += x[i] * c[t][i]
            a1 += x[i] * c[t + 1][i]
            a2 += x[i] * c[t + 2][i]
            a3 += x[i] * c[t + 3][i]
            b0 += x[i + 1] * c[t][i + 1]
            b1 += x[i + 1] * c[t + 1][i + 1]
            b2 += x[i + 1] * c[t + 2][i + 1]
            b3 += x[i + 1] * c[t + 3][i + 1]
        out[t] += sum_lanes(a0 + b0)
        out[t + 1] += sum_lanes(a1 + b1)
        out[t + 2] += sum_lanes(a2 + b2)
        out[t + 3] += sum_lanes(a3 + b3)
        t += 4
    while t < column_count:
        out[t] += dot(weights, columns[t], length)
        t += 1


cdef inline void combine(
    double* result, double constant, const double* coefficients, const double** columns,
    Py_ssize_t start, Py_ssize_t column_count, Py_ssize_t length,
) noexcept nogil:
    """Set `result` to `constant` plus the sum of coefficients[t] * columns[t][start:]. It may alias a column."""
    cdef Vector* out = <Vector*>result
    cdef const Vector* x
    cdef Vector s0, s1, s2, s3, s4, s5, s6, s7
    cdef double c
    cdef Py_ssize_t vector_count = length // WIDTH
    cdef Py_ssize_t t, i = 0
    while i + 8 <= vector_count:
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = ZERO + constant
        for t in range(column_count):
            x = <const Vector*>(columns[t] + start) + i
            c = coefficients[t]
            s0 += c * x[0]
            s1 += c * x[1]
            s2 += c * x[2]
            s3 += c * x[3]
            s4 += c * x[4]
            s5 += c * x[5]
            s6 += c * x[6]
            s7 += c * x[7]
        out[i] = s0
        out[i + 1] = s1
        out[i + 2] = s2
        out[i + 3] = s3
        out[i + 4] = s4
        out[i + 5] = s5
        out[i + 6] = s6
        out[i + 7] = s7
        i += 8
    while i < vector_count:
        s0 = s1 = ZERO + constant
        for t in range(column_count):
            x = <const Vector*>(columns[t] + start) + i
            c = coefficients[t]
            s0 += c * x[0]
            s1 += c * x[1]
        out[i] = s0
        out[i + 1] = s1
        i += 2


cdef inline void combine_four(
    double* results, Py_ssize_t result_stride, const double* constants, const double* coefficients,
    Py_ssize_t stride, const double** columns, Py_ssize_t start, Py_ssize_t column_count, Py_ssize_t length,
) noexcept nogil:
    """Apply `combine` to four rows of `coefficients`, which share each load; a single row is cache-bound."""
    cdef Vector value
    cdef Vector sums[4][4]
    cdef const Vector* x
    cdef Py_ssize_t unroll_count = 4 if WIDTH == 8 else 2  # the number of vectors whose sums fit in registers
    cdef Py_ssize_t j, t, v, i = 0
    while i + unroll_count <= length // WIDTH:
        for j in range(4):
            for v in range(unroll_count):
                sums[j][v] = ZERO + constants[j]
        for t in range(column_count):
            x = <const Vector*>(columns[t] + start) + i
            for v in range(unroll_count):
                value = pin_to_register(x[v])
                for j in range(4):
                    sums[j][v] += coefficients[j * stride + t] * value
        for j in range(4):
            for v in range(unroll_count):
                (<Vector*>(results + j * result_stride))[i + v] = sums[j][v]
        i += unroll_count
    while i < length // WIDTH:
        for j in range(4):
            sums[j][0] = ZERO + constants[j]
        for t in range(column_count):
            value = pin_to_register((<const Vector*>(columns[t] + start))[i])
            for j in range(4):
                sums[j][0] += coefficients[j * stride + t] * value
        for j in range(4):
            (<Vector*>(results + j * result_stride))[i] = sums[j][0]
        i += 1


cdef inline void add_product_tile(
    double* out, Py_ssize_t stride, const Vector* left, const double** columns, Py_ssize_t length
) noexcept nogil:
    """Add the inner product of left[j] and columns[t] to out[j, t], for j < 4 and t < 3. `left` has stride BLOCK."""
    cdef Vector value
    cdef Vector sums[4][3]
    cdef Py_ssize_t i, j, t
    for j in range(4):
        for t in range(3):
            sums[j][t] = ZERO
    for i in range(length // WIDTH):
        for j in range(4):
            value = pin_to_register(left[j * (BLOCK // WIDTH) + i])
            for t in range(3):
                sums[j][t] += value * (<const Vector*>columns[t])[i]
    for j in range(4):
        for t in range(3):
            out[j * stride + t] += sum_lanes(sums[j][t])


cdef inline void add_products(
    double* out, Py_ssize_t stride, const double* weights, const double** left, Py_ssize_t left_count,
    const double** right, Py_ssize_t column_count, Py_ssize_t length,
) noexcept nogil:
    """Add the weighted inner product of left[s] and right[t] to out[s, t]. `length` must not exceed BLOCK.

    If `left` and `right` are the same pointer, only the upper triangle of `out` is complete.
    """
    cdef double workspace[4 * BLOCK + 8]
    cdef double* weighted = <double*>((<size_t>&workspace[0] + 63) & ~(<size_t>63))
    cdef Py_ssize_t j, t, tile_height, s = 0
    while s < left_count:
        tile_height = min(left_count - s, 4)
        t = s if left == right else 0
        for j in range(tile_height):
            multiply(weighted + j * BLOCK, weights, left[s + j], length)
        while tile_height == 4 and t + 3 <= column_count:
            add_product_tile(out + s * stride + t, stride, <Vector*>weighted, right + t, length)
            t += 3
        for j in range(tile_height):
            add_dots(out + (s + j) * stride + t, weighted + j * BLOCK, right + t, column_count - t, length)
        s += 4


cdef inline void add_gram(
    double* out, const double* weights, const double** columns, Py_ssize_t column_count, Py_ssize_t length
) noexcept nogil:
    """Add the weighted Gram matrix of `columns` to `out`, of which only the upper triangle is complete."""
    add_products(out, column_count, weights, columns, column_count, columns, column_count, length)
