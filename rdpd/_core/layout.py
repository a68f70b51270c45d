"""The position of each parameter of a linear model in theta, and its working units."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rdpd._core.likelihood import LinearKernelPredictor, PredictorBlock
from rdpd._core.terms import ParameterBlock
from rdpd._design.matrix import DesignMatrix
from rdpd._families.base import Family
from rdpd._families.coordinates import Coordinates
from rdpd._kernels.marginals import Transform
from rdpd._utils.arrays import Array, pad_columns


@dataclass(frozen=True)
class Layout:
    blocks: Sequence[ParameterBlock]
    fixed: Mapping[int, float]  # by linear predictor, in the user's units
    family: Family
    designs: Mapping[str, DesignMatrix]  # as in `RowData`
    # An equivariant family sees the residuals of an initial fit, in units of their scale.
    origin: Array | float = 0.0  # that fit's whitened coefficients
    unit: float = 1.0

    @property
    def dimension(self) -> int:
        return self.blocks[-1].span.stop

    @property
    def aliased_count(self) -> int:
        return sum(len(self.designs[block.argument].aliased_indices) for block in self.blocks if block.terms)

    def get_index(self, predictor_index: int) -> int | None:
        """Return the index in theta of a linear predictor's first parameter; None if the predictor is fixed."""
        return next((b.span.start for b in self.blocks if b.parameter.predictor_index == predictor_index), None)

    def _get_shift(self, predictor_index: int) -> float:
        """Return a linear predictor's value in the user's units less that in working units."""
        return math.log(self.unit) if predictor_index == 1 else 0.0

    def _get_constant(self, block: ParameterBlock) -> Any:
        """Return the values of a block's parameters that set its linear predictor to 1 in every row."""
        return self.designs[block.argument].constant if block.terms else 1.0

    def build_kernel_predictor(self, offset: Array | float) -> LinearKernelPredictor:
        """Return the predictor in working units; `offset` is added to the first linear predictor."""
        by_index = {k: PredictorBlock((), None, value - self._get_shift(k)) for k, value in self.fixed.items()}
        for block in self.blocks:
            columns = self.designs[block.argument].columns if block.terms else None
            by_index[block.parameter.predictor_index] = PredictorBlock(range(self.dimension)[block.span], columns)
        offset = offset + by_index[0].offset
        by_index[0] = by_index[0]._replace(offset=pad_columns(offset)[0] if isinstance(offset, np.ndarray) else offset)
        return LinearKernelPredictor(self.dimension, [by_index[k] for k in range(len(by_index))])

    def to_theta(self, coefficients: Array, eta: Sequence[float]) -> Array:
        """Return theta for the first linear predictor's whitened `coefficients` and the others' values `eta`."""
        theta = np.zeros(self.dimension)
        for block in self.blocks:
            if index := block.parameter.predictor_index:
                theta[block.span] = (eta[index] - self._get_shift(index)) * self._get_constant(block)
            else:
                theta[block.span] = (coefficients - self.origin) / self.unit
        return theta

    def get_bounds(self) -> tuple[Array, Array]:
        lower, upper = np.empty((2, self.dimension))
        for block in self.blocks:
            lower[block.span], upper[block.span] = (-np.inf, np.inf) if block.terms else block.parameter.bounds
        return lower, upper

    def build_coordinates(self) -> Coordinates:
        shift = np.zeros(self.dimension)
        matrix = np.zeros((self.dimension, self.dimension))
        transforms: list[Transform] = []
        jeffreys: list[tuple[float, float] | None] = []
        coefficient_indices: list[int] = []
        for block in self.blocks:
            design = self.designs.get(block.argument)
            to_psi: Any = block.parameter.sign * (design.to_user if design else 1.0)
            if not block.parameter.predictor_index:
                shift[block.span] = np.dot(to_psi, self.origin) if np.ndim(self.origin) else 0
                to_psi *= self.unit
            elif unit_shift := self._get_shift(block.parameter.predictor_index):
                shift[block.span] = np.dot(to_psi, self._get_constant(block)) * unit_shift
            if design and design.aliased_indices:
                # Along the null space, a unit of theta must far exceed the coefficients that the data determine.
                to_psi[:, design.aliased_indices] *= 10 * max(1, np.abs(self.origin).max() / self.unit)
            matrix[block.span, block.span] = to_psi
            transforms += [Transform.IDENTITY if design else block.parameter.transform] * len(block.names)
            coefficient_jeffreys = (1.0, 1.0) if self.family.is_equivariant else None
            jeffreys += [coefficient_jeffreys if design else block.parameter.jeffreys] * len(block.names)
            if block.argument == "X":  # the prior key "coef" omits the terms with a prior of their own, which come last
                penalized_count = sum(len(term.names) for term in block.terms if term.is_penalized)
                coefficient_indices += range(block.span.start, block.span.stop - penalized_count)
        names = [name for block in self.blocks for name in block.names]
        joint_transform = None if self.family.is_regression else self.family.build_joint_transform(self.fixed)
        return Coordinates(names, shift, matrix, transforms, coefficient_indices, jeffreys, joint_transform)
