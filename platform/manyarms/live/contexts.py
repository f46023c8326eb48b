"""A context as the store keeps it: a vector as little-endian float64 bytes, and fields as a JSON object."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from manyarms_models.bandit import Bandit
from manyarms_models.features import plain_value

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
    return {name: _field(name, value) for name, value in context.items()}


def packed(context: Context) -> bytes | str:
    if isinstance(context, dict):
        return _JSON.encode(context)
    return context.astype(_VECTOR, copy=False).tobytes()


def unpacked(stored: bytes | str) -> Context:
    return (
        json.loads(stored) if isinstance(stored, str) else np.frombuffer(stored, _VECTOR).astype(np.float64)
    )


def _field(name: Any, value: Any) -> str | float | None:
    if not isinstance(name, str):
        raise ValueError(f"The field {name!r} needs a name that is text.")
    value = plain_value(name, value)
    if isinstance(value, float) and math.isinf(value):
        raise ValueError(f"{name} is {value}; it must be finite.")
    return value
