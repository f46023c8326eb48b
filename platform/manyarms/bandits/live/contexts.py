"""A context as the store keeps it: a vector as little-endian float64 bytes, and fields as a JSON object."""

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from manyarms_models.bandits.features import plain_tree
from manyarms_models.bandits.named import Bandit

Context: TypeAlias = np.ndarray | dict[str, Any]

_VECTOR = np.dtype("<f8")
_JSON = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def checked(context: Any, bandit: Bandit) -> Context:
    """One context, in the form that `unpacked(packed(...))` gives back unchanged.

    It has fields only if the bandit takes them. A log that mixed fields with vectors could not be evaluated.
    """
    if hasattr(context, "iloc") and context.ndim == 2 and len(context) == 1:
        context = context.astype(object).iloc[0]
    if bandit.encoding is None:
        vector = bandit.encode(context)
        if vector.ndim != 1 and not (len(vector) == 1 and hasattr(context, "toarray")):
            raise ValueError("decide takes one context: a 1-D array, or a row of a DataFrame.")
        bandit.remember_columns(context)
        return vector.ravel()
    if not (isinstance(context, Mapping) or (hasattr(context, "iloc") and context.ndim == 1)):
        raise ValueError("decide takes one context with named fields: a dict, or a row of a DataFrame.")
    return plain_tree("context", dict(context))


def nested(context: Any) -> dict[str, Any]:
    """The same for a bandit over items, whose context is a dict or `None`."""
    if not isinstance(context, Mapping | None):
        raise ValueError(f"context is a {type(context).__name__}; give a dict, which may be nested.")
    return plain_tree("context", context or {})


def as_fields(context: Context) -> dict[str, Any]:
    """A vector's entries are named by their indices."""
    return context if isinstance(context, dict) else {str(at): x for at, x in enumerate(context.tolist())}


def packed(context: Context) -> bytes | str:
    if isinstance(context, dict):
        return _JSON.encode(context)
    return context.astype(_VECTOR, copy=False).tobytes()


def unpacked(stored: bytes | str) -> Context:
    return (
        json.loads(stored) if isinstance(stored, str) else np.frombuffer(stored, _VECTOR).astype(np.float64)
    )
