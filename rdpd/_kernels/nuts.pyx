"""The no-U-turn sampler of Hoffman and Gelman, with multinomial selection, in whitened coordinates."""

from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.math cimport INFINITY, M_PI, cos, exp, fabs, log, log1p, pow, sin, sqrt
from libc.string cimport memcpy, memset

from rdpd._kernels.interfaces cimport Density

import numpy as np


cdef extern from "numpy/random/bitgen.h":
    ctypedef struct bitgen_t:
        void* state
        double (*next_double)(void* state) noexcept nogil

cdef enum:
    MAX_DEPTH = 10
cdef double TARGET_ACCEPTANCE = 0.85


cdef inline double log_add_exp(double a, double b) noexcept nogil:
    return max(a, b) + log1p(exp(-fabs(a - b)))


cdef class Chain:
    """A Markov chain for `density` that starts at `position`. If `step_size` is 0, only independence proposals move it.

    A state is one array of length 3 d + 1: the position, the gradient, the momentum and the log density.
    """

    cdef Density density
    cdef object generator  # owns the memory of `bit_generator`
    cdef bitgen_t* bit_generator
    cdef Py_ssize_t d
    cdef double[::1] current_state
    cdef double[:, ::1] end_states  # the backward and the forward end of the trajectory
    cdef double[:, ::1] proposed_states  # by depth: the state that a subtree proposes
    cdef double[:, ::1] first_states  # by depth: the first state of a subtree
    cdef double initial_log_joint, acceptance_sum  # of the last trajectory
    cdef Py_ssize_t leaf_count  # of the last trajectory
    cdef double mean_error, mean_log_step, log_step_center  # for dual averaging
    cdef Py_ssize_t adaptation_count
    cdef bint has_trajectories
    cdef readonly double step_size
    cdef readonly Py_ssize_t divergences

    def __init__(self, Density density, position, generator, double step_size):
        self.density = density
        self.d = density.dimension
        self.generator = generator
        self.bit_generator = <bitgen_t*>PyCapsule_GetPointer(generator.bit_generator.capsule, "BitGenerator")
        self.step_size = step_size
        self.log_step_center = log(2 * step_size)
        self.has_trajectories = step_size > 0
        cdef Py_ssize_t state_size = 3 * self.d + 1
        self.current_state = np.concatenate([position, np.zeros(state_size - self.d)])
        self.end_states = np.zeros((2, state_size))
        self.proposed_states = np.zeros((MAX_DEPTH + 1, state_size))
        self.first_states = np.zeros((MAX_DEPTH + 1, state_size))
        self.evaluate_density(&self.current_state[0])

    cdef double draw_uniform(self) noexcept nogil:
        """Return a uniform variate in (0, 1]."""
        return 1 - self.bit_generator.next_double(self.bit_generator.state)

    cdef void copy_state(self, double* destination, const double* source) noexcept nogil:
        memcpy(destination, source, sizeof(double) * (3 * self.d + 1))

    cdef int evaluate_density(self, double* state) except -1 nogil:
        """Set the gradient and the log density of `state` from its position."""
        memset(state + self.d, 0, sizeof(double) * self.d)
        state[3 * self.d] = 0
        return self.density.accumulate(state, 1, state + 3 * self.d, state + self.d)

    cdef double compute_log_joint(self, const double* state) noexcept nogil:
        """Return the joint log density of the position and the momentum of `state`."""
        cdef double total = state[3 * self.d]
        cdef Py_ssize_t j
        for j in range(2 * self.d, 3 * self.d):
            total -= 0.5 * state[j] * state[j]
        return total

    cdef bint is_u_turn(self, const double* first, const double* last, double direction) noexcept nogil:
        """Return whether the momentum at either state opposes `direction * (last - first)`."""
        cdef double displacement
        cdef double first_projection = 0
        cdef double last_projection = 0
        cdef Py_ssize_t j
        for j in range(self.d):
            displacement = direction * (last[j] - first[j])
            first_projection += displacement * first[2 * self.d + j]
            last_projection += displacement * last[2 * self.d + j]
        return first_projection < 0 or last_projection < 0

    cdef double take_leapfrog_step(self, double* state, double step) except? -1e308 nogil:
        """Advance `state` in place and return its log weight; -inf terminates the trajectory."""
        cdef Py_ssize_t j
        cdef Py_ssize_t d = self.d
        for j in range(d):
            state[2 * d + j] += 0.5 * step * state[d + j]
            state[j] += step * state[2 * d + j]
        self.evaluate_density(state)
        if not state[3 * d] > -INFINITY:
            return -INFINITY  # Leaving the support is not a divergence, and does not affect step size adaptation.
        for j in range(d):
            state[2 * d + j] += 0.5 * step * state[d + j]
        cdef double log_weight = self.compute_log_joint(state) - self.initial_log_joint
        self.leaf_count += 1
        if not log_weight > -1000:
            self.divergences += 1
            return -INFINITY
        self.acceptance_sum += exp(min(log_weight, 0))
        return log_weight

    cdef double build_subtree(self, double* state, int depth, double step) except? -1e308 nogil:
        """Advance `state` by 2^depth leapfrog steps and set `proposed_states[depth]`.

        Return the log of the subtree's total weight, or -inf if it makes a U-turn or is terminated.
        """
        cdef double first_log_weight, second_log_weight
        if depth == 0:
            first_log_weight = self.take_leapfrog_step(state, step)
            self.copy_state(&self.proposed_states[0, 0], state)
            self.copy_state(&self.first_states[0, 0], state)
            return first_log_weight
        first_log_weight = self.build_subtree(state, depth - 1, step)
        if first_log_weight == -INFINITY:
            return -INFINITY
        self.copy_state(&self.proposed_states[depth, 0], &self.proposed_states[depth - 1, 0])
        self.copy_state(&self.first_states[depth, 0], &self.first_states[depth - 1, 0])
        second_log_weight = self.build_subtree(state, depth - 1, step)
        if second_log_weight == -INFINITY or self.is_u_turn(&self.first_states[depth, 0], state, step):
            return -INFINITY
        cdef double log_weight = log_add_exp(first_log_weight, second_log_weight)
        if log(self.draw_uniform()) < second_log_weight - log_weight:
            self.copy_state(&self.proposed_states[depth, 0], &self.proposed_states[depth - 1, 0])
        return log_weight

    cdef void draw_momentum(self) noexcept nogil:
        """Set the momentum of `current_state` to standard normal variates, by the Box-Muller transform."""
        cdef Py_ssize_t j
        cdef double radius, angle
        cdef double* momentum = &self.current_state[2 * self.d]
        for j in range(0, self.d, 2):
            radius = sqrt(-2 * log(self.draw_uniform()))
            angle = 2 * M_PI * self.draw_uniform()
            momentum[j] = radius * cos(angle)
            if j + 1 < self.d:
                momentum[j + 1] = radius * sin(angle)

    cdef int run_trajectory(self) except -1 nogil:
        """Update `current_state` by one NUTS transition."""
        cdef double subtree_log_weight
        cdef double total_log_weight = 0
        cdef int depth
        cdef bint is_forward
        # Jitter prevents periodic trajectories on a nearly normal target.
        cdef double step = self.step_size * (0.8 + 0.4 * self.draw_uniform())
        self.draw_momentum()
        self.initial_log_joint = self.compute_log_joint(&self.current_state[0])
        self.acceptance_sum = 0
        self.leaf_count = 0
        self.copy_state(&self.end_states[0, 0], &self.current_state[0])
        self.copy_state(&self.end_states[1, 0], &self.current_state[0])
        for depth in range(MAX_DEPTH):
            is_forward = self.draw_uniform() < 0.5
            if is_forward:
                subtree_log_weight = self.build_subtree(&self.end_states[1, 0], depth, step)
            else:
                subtree_log_weight = self.build_subtree(&self.end_states[0, 0], depth, -step)
            if subtree_log_weight == -INFINITY:
                break
            if log(self.draw_uniform()) < subtree_log_weight - total_log_weight:
                self.copy_state(&self.current_state[0], &self.proposed_states[depth, 0])
            total_log_weight = log_add_exp(total_log_weight, subtree_log_weight)
            if self.is_u_turn(&self.end_states[0, 0], &self.end_states[1, 0], 1):
                break
        return 0

    cdef void adapt_step_size(self) noexcept nogil:
        """Update the log step size by dual averaging, with Hoffman and Gelman's constants."""
        self.adaptation_count += 1
        cdef double t = self.adaptation_count
        cdef double acceptance = self.acceptance_sum / self.leaf_count if self.leaf_count else 0.5
        self.mean_error += (TARGET_ACCEPTANCE - acceptance - self.mean_error) / (t + 10)
        cdef double log_step = self.log_step_center - sqrt(t) / 0.05 * self.mean_error
        self.mean_log_step += pow(t, -0.75) * (log_step - self.mean_log_step)
        self.step_size = exp(log_step)

    def end_warmup(self):
        """End the warm-up: fix `step_size` at its dual average and reset `divergences`."""
        self.step_size = exp(self.mean_log_step)
        self.divergences = 0

    cdef int run_independence_steps(
        self, Density proposal, const double[:, ::1] points, const double[::1] log_weights
    ) except -1 nogil:
        """Take an independence Metropolis step for each row of `points`, which are draws from `proposal`.

        `log_weights` holds their precomputed log ratios of the target density to `proposal`.
        """
        cdef double log_proposal = 0
        cdef Py_ssize_t i
        cdef Py_ssize_t accepted_index = -1
        proposal.accumulate(&self.current_state[0], 1, &log_proposal, NULL)
        cdef double current_log_weight = self.current_state[3 * self.d] - log_proposal
        for i in range(points.shape[0]):
            if log(self.draw_uniform()) < log_weights[i] - current_log_weight:
                accepted_index = i
                current_log_weight = log_weights[i]
        if accepted_index >= 0:
            memcpy(&self.current_state[0], &points[accepted_index, 0], sizeof(double) * self.d)
            self.evaluate_density(&self.current_state[0])
        return 0

    def advance(
        self, Py_ssize_t iteration_count, bint is_warm_up,
        Density proposal=None, const double[:, :, ::1] proposed_points=None, const double[:, ::1] log_weights=None,
    ):
        """Return the next positions, with shape (iteration_count, dimension).

        If `proposal` is given, iteration i ends with independence steps for `proposed_points[i]` and `log_weights[i]`.
        """
        result = np.empty((iteration_count, self.d))
        cdef double[:, ::1] out = result
        cdef Py_ssize_t i
        with nogil:
            for i in range(iteration_count):
                if self.has_trajectories:
                    self.run_trajectory()
                    if is_warm_up:
                        self.adapt_step_size()
                if proposal is not None:
                    self.run_independence_steps(proposal, proposed_points[i], log_weights[i])
                memcpy(&out[i, 0], &self.current_state[0], sizeof(double) * self.d)
        return result
