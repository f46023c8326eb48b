"""Solving arms afresh from their sums, by Cholesky factorisation in one compiled loop."""

import numpy as np
from numpy import uint64

from manyarms_models.compiling import compiled, inlined


@inlined
def _row_dot(left: np.ndarray, i: int, right: np.ndarray, j: int, start: int, stop: int) -> float:
    total = 0.0
    for k in range(uint64(start), uint64(stop)):
        total += left[uint64(i), k] * right[uint64(j), k]
    return total


@compiled
def _invert_factor(matrix: np.ndarray, root: np.ndarray) -> bool:
    """Write the upper triangular R with R Rᵀ = M⁻¹. `matrix` is used up. False if it has no such factor."""
    size = len(matrix)
    for j in range(size):
        pivot = matrix[j, j] - _row_dot(matrix, j, matrix, j, 0, j)
        if not pivot > 0.0:
            return False
        matrix[j, j] = reciprocal = 1.0 / np.sqrt(pivot)
        for i in range(j + 1, size):
            matrix[i, j] = reciprocal * (matrix[i, j] - _row_dot(matrix, i, matrix, j, 0, j))
    root[:] = 0.0
    for i in range(size):
        root[i, i] = matrix[i, i]
        for j in range(i):
            root[j, i] = -matrix[i, i] * _row_dot(matrix, i, root, j, j, i)
    return True


@compiled
def solve(
    arms: np.ndarray,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    ridge: float,
) -> None:
    """Write A⁻¹ and θ of these arms.

    Large collinear features round the ridge away. With A scaled to a unit diagonal, a jitter of the size of
    that rounding puts it back without disturbing features on other scales.
    """
    size = moment.shape[1]
    matrix = np.empty((size, size))
    root = np.empty((size, size))
    for arm in arms:
        scale = 1.0 / np.sqrt(gram[arm, :size] + ridge)
        for digits in range(16):
            for k in range(1, size // 2 + 1):
                for i in range(size):
                    j = i + k if i + k < size else i + k - size
                    matrix[max(i, j), min(i, j)] = gram[arm, k * size + i] * scale[i] * scale[j]
            np.fill_diagonal(matrix, 1.0 + size * 10.0 ** (digits - 15))
            if _invert_factor(matrix, root):
                break
        root *= scale.reshape(size, 1)
        np.dot(root, root.T, matrix)
        for k in range(size // 2 + 1):
            for i in range(size):
                j = i + k if i + k < size else i + k - size
                inverse[arm, k * size + i] = matrix[min(i, j), max(i, j)]
        theta[arm] = root @ (moment[arm] @ root)
