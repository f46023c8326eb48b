"""Solving every arm afresh in one compiled loop, which forgetting needs after each update."""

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
def solve_all(
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    ridge: float,
    rows: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """`TorchPosterior.solve` with its least jitter, for every arm. Gives the arms that need more."""
    arms, size = moment.shape
    matrix = np.empty((size, size))
    root = np.empty((size, size))
    failed = np.zeros(arms, np.bool_)
    for arm in range(arms):
        scale = 1.0 / np.sqrt(gram[arm, :size] + ridge)
        for entry in range(size, len(rows)):
            i = max(rows[entry], columns[entry])
            j = min(rows[entry], columns[entry])
            matrix[i, j] = gram[arm, entry] * scale[i] * scale[j]
        np.fill_diagonal(matrix, 1.0 + size * 1e-15)
        if not _invert_factor(matrix, root):
            failed[arm] = True
            continue
        root *= scale.reshape(size, 1)
        np.dot(root, root.T, matrix)
        for entry in range(len(rows)):
            inverse[arm, entry] = matrix[min(rows[entry], columns[entry]), max(rows[entry], columns[entry])]
        theta[arm] = root @ (moment[arm] @ root)
    return np.flatnonzero(failed)
