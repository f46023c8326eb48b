import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

from manyarms_models.checks import as_floats

FLOAT32 = np.dtype(np.float32)
X = np.array([[1.0, 0.0, 2.0], [0.0, -3.0, 0.0]])


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        sparse.csr_matrix,
        sparse.coo_array,
        lambda x: x.astype(object),
        lambda x: torch.tensor(x, requires_grad=True),
        lambda x: torch.tensor(x).bfloat16(),
        lambda x: torch.tensor(x).to_sparse(),
    ],
)
@pytest.mark.parametrize("dtype", [FLOAT32, X.dtype])
def test_every_container_gives_the_same_array(convert, dtype):
    array = as_floats("x", convert(X), dtype)
    assert (array.dtype, array.flags.c_contiguous, array.tolist()) == (dtype, True, X.tolist())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [FLOAT32, X.dtype])
@pytest.mark.parametrize("bad", [np.nan, -np.inf, 2e15, 1e300])
def test_the_first_unusable_value_is_named(bad, dtype):
    with pytest.raises(ValueError, match=r"x\[1, 0\] is .* within ±1e\+15"):
        as_floats("x", np.array([[0, 1], [bad, bad]]), dtype, 1e15)


def test_many_values_near_the_limit_are_accepted():
    assert as_floats("x", np.full(100, 9e49)).shape == (100,)


def test_a_sparse_matrix_that_would_fill_the_memory_is_refused():
    with pytest.raises(ValueError, match="when dense"):
        as_floats("x", sparse.coo_array((10**6, 10**5)))
