"""Compiled CPU loops. Arguments are checked, contiguous float64 arrays.

A symmetric d×d matrix is *packed* by its wrapped diagonals: entry k·d + i holds M[i, (i + k) mod d], for k
from 0 to d // 2. Storing only this half of the matrix halves the memory traffic that bounds a bandit with
many arms and makes xᵀMx one dot product with the packed x xᵀ. Unlike the rows of a triangle, these diagonals
are all equally long, so loops over them vectorise well.

Inner loops count with unsigned integers, which spares numba's test for negative indices and lets
them vectorise.
"""

import numpy as np
from numpy import uint64

from manyarms_models.compiling import compiled, in_place, inlined

# A Sherman-Morrison step loses about log10(xᵀA⁻¹x) digits, and rounding builds up over many steps.
_MAX_STABLE_VARIANCE = 1e6
_UPDATES_BETWEEN_SOLVES = 8192


def packed_indices(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each packed entry."""
    diagonals, rows = np.divmod(np.arange((size // 2 + 1) * size), size)
    return rows, (rows + diagonals) % size


@inlined
def dot(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(uint64(len(left))):
        total += left[i] * right[i]
    return total


@inlined
def pack_square(x: np.ndarray, twice: np.ndarray, packed: np.ndarray) -> None:
    """Write x xᵀ, doubled wherever an entry stands for two, so that xᵀMx is its `dot` with the packed M.

    `twice` is scratch space for x twice in a row, so that x[(i + k) mod d] is `twice[i + k]`.
    """
    size = uint64(len(x))
    for i in range(size):
        twice[i] = twice[size + i] = x[i]
    for k in range(size // uint64(2) + uint64(1)):
        weight = 1.0 if k == 0 or k + k == size else 2.0
        start = k * size
        for i in range(size):
            packed[start + i] = weight * twice[i] * twice[i + k]


@inlined
def _add_square(packed: np.ndarray, twice: np.ndarray, size: uint64, sign: float) -> None:
    """Add `sign` · x xᵀ to the packed matrix in place. `twice` holds x twice in a row."""
    for k in range(size // uint64(2) + uint64(1)):
        start = k * size
        for i in range(size):
            packed[start + i] += sign * twice[i] * twice[i + k]


@inlined
def _multiply(packed: np.ndarray, x: np.ndarray, twice: np.ndarray, product: np.ndarray) -> None:
    """Write Mx to the start of `product`, which has room for 3d numbers."""
    size = uint64(len(x))
    for i in range(size):
        twice[i] = twice[size + i] = x[i]
        product[i] = product[size + i] = product[size + size + i] = 0.0
    for k in range(size // uint64(2) + uint64(1)):
        start = k * size
        mirrored = size + k
        for i in range(size):
            product[i] += packed[start + i] * twice[i + k]
        if k != 0 and k + k != size:
            for i in range(size):
                product[mirrored + i] += packed[start + i] * twice[i]
    for i in range(size):
        product[i] += product[size + i] + product[size + size + i]


@compiled
def unpack(packed: np.ndarray, size: int) -> np.ndarray:
    matrix = np.empty((size, size))
    side = uint64(size)
    for k in range(side // uint64(2) + uint64(1)):
        for i in range(side):
            j = i + k if i + k < side else i + k - side
            matrix[i, j] = matrix[j, i] = packed[k * side + i]
    return matrix


@inlined
def column_dot(packed: np.ndarray, index: int, x: np.ndarray) -> float:
    """Multiply x by one column of a packed matrix."""
    size = len(x)
    total = 0.0
    for row in range(size):
        diagonal = index - row + (size if row > index else 0)
        place = diagonal * size + row if 2 * diagonal <= size else (size - diagonal) * size + index
        total += x[uint64(row)] * packed[uint64(place)]
    return total


@compiled
def variances(x: np.ndarray, inverse: np.ndarray) -> np.ndarray:
    """Compute xᵀA⁻¹x, shaped (rows, arms)."""
    rows, features = x.shape
    arms = len(inverse)
    result = np.empty((rows, arms))
    twice = np.empty(2 * features)
    if rows == 1:
        square = np.empty(inverse.shape[1])
        pack_square(x[0], twice, square)
        for arm in range(arms):
            result[0, arm] = dot(inverse[arm], square)
    elif arms == 1:
        projected = x @ unpack(inverse[0], features)
        for row in range(rows):
            result[row, 0] = dot(projected[row], x[row])
    else:
        # Small blocks of squares stay in cache, but each block reads every matrix again.
        block = max(2**16 // inverse.shape[1], min(arms, 48))
        squares = np.empty((min(block, rows), inverse.shape[1]))
        for first in range(0, rows, block):
            count = min(block, rows - first)
            for row in range(count):
                pack_square(x[first + row], twice, squares[row])
            np.dot(squares[:count], inverse.T, result[first : first + count])
    for row in range(rows):
        for arm in range(arms):
            result[row, arm] = max(result[row, arm], 0.0)  # rounding can push it below zero
    return result


@compiled
def means(x: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Compute xᵀθ, shaped (rows, arms)."""
    if len(x) > 1 and len(theta) > 1:
        return x @ theta.T
    mean = np.empty((len(x), len(theta)))
    for row in range(len(x)):
        for arm in range(len(theta)):
            mean[row, arm] = dot(x[row], theta[arm])
    return mean


@compiled
def correlate(noise: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """Multiply each row of `noise` by the Cholesky factor of a packed covariance.

    Collinear features leave A⁻¹ singular to within rounding. Such directions get no noise, not an error.
    """
    size = noise.shape[1]
    root = unpack(covariance, size)
    for i in range(size):
        for j in range(i):
            rest = root[i, j] - dot(root[i, :j], root[j, :j])
            root[i, j] = rest / root[j, j] if root[j, j] else 0.0
        pivot = root[i, i] - dot(root[i, :i], root[i, :i])
        root[i, i] = np.sqrt(pivot) if pivot > 1e-14 * abs(root[i, i]) else 0.0
        root[i, i + 1 :] = 0.0
    return noise @ root.T


@inlined
def largest_row_sum(packed: np.ndarray, size: uint64, sums: np.ndarray) -> float:
    """Bound a packed matrix's eigenvalues by Gershgorin's theorem. `sums` has room for 3d numbers."""
    for i in range(size + size + size):
        sums[i] = 0.0
    for k in range(size // uint64(2) + uint64(1)):
        start = k * size
        mirrored = size + k
        for i in range(size):
            sums[i] += abs(packed[start + i])
        if k != 0 and k + k != size:
            for i in range(size):
                sums[mirrored + i] += abs(packed[start + i])
    largest = 0.0
    for i in range(size):
        largest = max(largest, sums[i] + sums[size + i] + sums[size + size + i])
    return largest


@inlined
def add_row(x: np.ndarray, reward: float, gram: np.ndarray, moment: np.ndarray, scratch: np.ndarray) -> None:
    """Add a row to an arm's sums. `scratch` holds 5d numbers, here and below."""
    size = uint64(len(x))
    for i in range(size):
        moment[i] += reward * x[i]
        scratch[i] = scratch[size + i] = x[i]
    _add_square(gram, scratch, size, 1.0)


@compiled
def solve_packed(inverse: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return A⁻¹x for a packed A⁻¹."""
    scratch = np.empty(5 * len(x))
    _multiply(inverse, x, scratch, scratch[2 * len(x) :])
    return scratch[2 * len(x) : 3 * len(x)]


@inlined
def sherman_morrison(
    x: np.ndarray, reward: float, inverse: np.ndarray, theta: np.ndarray, scratch: np.ndarray
) -> bool:
    """Update A⁻¹ and θ for one row. Return True, and change nothing, if the update would be unstable."""
    size = uint64(len(x))
    gain = scratch[2 * len(x) :]
    _multiply(inverse, x, scratch, gain)
    variance = 0.0
    error = reward
    for i in range(size):
        variance += x[i] * gain[i]
        error -= x[i] * theta[i]
    if not 0.0 <= variance <= _MAX_STABLE_VARIANCE:
        return True
    shrink = 1.0 / np.sqrt(1.0 + variance)
    for i in range(size):
        theta[i] += error / (1.0 + variance) * gain[i]
        scratch[i] = scratch[size + i] = shrink * gain[i]
    _add_square(inverse, scratch, size, -1.0)
    return False


@in_place
def update(
    x: np.ndarray,
    reward: float,
    arm: int,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    count: np.ndarray,
    scratch: np.ndarray,
) -> bool:
    """Learn one row. Return True if the arm's A⁻¹ and θ must be recomputed from its sums."""
    add_row(x, reward, gram[arm], moment[arm], scratch)
    count[arm] += 1
    if count[arm] % _UPDATES_BETWEEN_SOLVES == 0:
        return True
    return sherman_morrison(x, reward, inverse[arm], theta[arm], scratch)


@compiled
def update_rows(
    x: np.ndarray,
    rewards: np.ndarray,
    arms: np.ndarray,
    order: np.ndarray,
    gram: np.ndarray,
    moment: np.ndarray,
    inverse: np.ndarray,
    theta: np.ndarray,
    count: np.ndarray,
) -> int:
    """Learn rows in `order` until an arm needs recomputing. Return that row's position in `order`, or -1."""
    scratch = np.empty(5 * x.shape[1])
    for place, row in enumerate(order):
        if update(x[row], rewards[row], arms[row], gram, moment, inverse, theta, count, scratch):
            return place
    return -1


@compiled
def add_rows(
    x: np.ndarray, rewards: np.ndarray, rows: np.ndarray, gram: np.ndarray, moment: np.ndarray
) -> None:
    """Add the listed rows to an arm's sums, by one matrix product."""
    size = uint64(x.shape[1])
    block = np.empty((len(rows), x.shape[1]))
    for place, row in enumerate(rows):
        for i in range(size):
            block[place, i] = x[row, i]
            moment[i] += rewards[row] * x[row, i]
    products = block.T @ block
    for k in range(size // uint64(2) + uint64(1)):
        for i in range(size):
            j = i + k if i + k < size else i + k - size
            gram[k * size + i] += products[min(i, j), max(i, j)]


@inlined
def _row_dot(left: np.ndarray, i: int, right: np.ndarray, j: int, start: int, stop: int) -> float:
    total = 0.0
    for k in range(uint64(start), uint64(stop)):
        total += left[uint64(i), k] * right[uint64(j), k]
    return total


@in_place
def _invert_factor(matrix: np.ndarray, root: np.ndarray) -> bool:
    """Write the upper triangular R with R Rᵀ = M⁻¹ to `root`, overwriting `matrix`.

    Returns False if M is not positive definite.
    """
    size = len(matrix)
    for j in range(size):
        pivot = matrix[j, j] - _row_dot(matrix, j, matrix, j, 0, j)
        if not pivot > 0.0:
            return False
        matrix[j, j] = reciprocal = 1.0 / np.sqrt(pivot)
        for i in range(j + 1, size):
            matrix[i, j] = reciprocal * (matrix[i, j] - _row_dot(matrix, i, matrix, j, 0, j))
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
    """Compute A⁻¹ and θ of these arms from their sums, by Cholesky factorisation.

    With large collinear features, the ridge term is lost to rounding. So A is scaled to a unit diagonal, and
    a jitter of the size of the rounding error is added, which does not disturb features on other scales.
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
            for i in range(size):
                matrix[i, i] = 1.0 + size * 10.0 ** (digits - 15)
            if _invert_factor(matrix, root):
                break
        for i in range(size):
            for j in range(size):
                root[i, j] = root[i, j] * scale[i] if j >= i else 0.0
        np.dot(root, root.T, matrix)
        for k in range(size // 2 + 1):
            for i in range(size):
                j = i + k if i + k < size else i + k - size
                inverse[arm, k * size + i] = matrix[min(i, j), max(i, j)]
        np.dot(root, moment[arm] @ root, theta[arm])
