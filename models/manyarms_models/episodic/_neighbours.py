"""What a query finds, and the kernel that makes one value of it."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

DELTA = 1e-3

_A = TypeVar("_A", np.ndarray, Tensor)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Copies of each query's nearest entries, nearest first: tensors for a tensor, and otherwise arrays.

    The shapes are those of a batch. A single query has no first axis.
    """

    values: Any
    """(queries, k)"""
    distances: Any
    """(queries, k), Euclidean."""
    indices: Any
    """(queries, k): the entries' slots."""
    keys: Any
    """(queries, k, key_width)"""
    _texts: np.ndarray | None = field(repr=False)

    @cached_property
    def extras(self) -> list[Any]:
        """A list for each query, with `None` for an entry that has no extra data."""
        texts = np.full(self.indices.shape, None) if self._texts is None else self._texts
        return list(_decoded(texts.tolist()))


def kernel_mean(squared_distances: _A, values: _A, delta: float = DELTA) -> _A:
    """The mean over the last axis, weighted by 1 / (d² + δ) (Pritzel et al. 2017, equations 2 and 5)."""
    weights = 1 / (squared_distances + delta)
    return (weights / weights.sum(-1)[..., None] * values).sum(-1)


def _decoded(texts: list[Any] | str | None) -> Any:
    if isinstance(texts, list):
        return [_decoded(text) for text in texts]
    return None if texts is None else json.loads(texts)
