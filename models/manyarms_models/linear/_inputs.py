"""Checking callers' arrays and bringing them to the one form that the kernels take."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike

from manyarms_models.checks import LARGEST
from manyarms_models.linear._kernels import all_usable

_FLOAT64 = np.dtype(np.float64)
_PLAIN_NUMBERS = (float, int)


def as_floats(name: str, values: Any) -> np.ndarray:
    """A contiguous float64 array of finite numbers. It may be the caller's own: never write to it."""
    if type(values) is not np.ndarray or values.dtype is not _FLOAT64 or not values.flags.c_contiguous:
        values = _convert(name, values)
    if not all_usable(values):
        index = np.argwhere(~(np.abs(values) <= LARGEST))[0].tolist()
        raise ValueError(
            f"{name}{index or ''} is {values[tuple(index)]}; it must be finite and within ±{LARGEST:g}."
        )
    return values


def _convert(name: str, values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64).numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biufO":
            return np.asarray(array, dtype=np.float64, order="C")
    except (TypeError, ValueError, OverflowError):
        pass
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise ValueError(
            f"{name} has named fields, which need a bandit built with features=EXAMPLE_CONTEXTS."
        )
    raise ValueError(f"{name} must hold real numbers only, in rows of equal length.")


def as_features(name: str, values: Any, features: int, ranks: tuple[int, ...]) -> np.ndarray:
    """Like `as_floats`, with one of `ranks` axes of which the last holds the features."""
    array = as_floats(name, values)
    if array.ndim not in ranks or array.shape[-1] != features:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise ValueError(
            f"{name} has shape {array.shape}; it must be {wanted} with {features} features on the last axis."
        )
    return array


def as_reward(reward: Any) -> float:
    if isinstance(reward, _PLAIN_NUMBERS) and abs(reward) <= LARGEST:
        return float(reward)
    return float(as_rewards(reward, 1)[0])


def as_rewards(rewards: Any, rows: int) -> np.ndarray:
    array = as_floats("reward", rewards)
    if array.size != rows or array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"reward has shape {array.shape}; give one for each of the {rows} row(s) of x.")
    return array.reshape(rows)


def as_weights(weights: Any, rows: int) -> np.ndarray:
    array = as_floats("weight", weights)
    if array.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"weight has shape {array.shape}; give one, or one for each of the {rows} row(s).")
    if (array < 0).any():
        raise ValueError(f"A weight is {array.min()}; it must be 0 or more.")
    return np.broadcast_to(array.reshape(-1), rows)


def as_mask(allowed: Any, shape: tuple[int, ...], index: Callable[[Any], int]) -> np.ndarray | None:
    """`allowed` as booleans (decisions, options). It lists options, or is such a mask, or one row of it."""
    if allowed is None:
        return None
    allowed = allowed.numpy(force=True) if isinstance(allowed, torch.Tensor) else allowed
    if isinstance(allowed, str) or not isinstance(allowed, Iterable):
        raise ValueError(f"allowed is {allowed!r}; give a list, such as [{allowed!r}].")
    if isinstance(allowed, pd.Series) and allowed.index.inferred_type == "string" and _are_flags(allowed):
        allowed = allowed.to_dict()
    if isinstance(allowed, Mapping) and _are_flags(allowed.values()):
        allowed = [option for option, flag in allowed.items() if flag]
    listed = allowed if isinstance(allowed, np.ndarray) else np.array(list(allowed), dtype=object)
    if listed.dtype == bool or (listed.size and _are_flags(listed.flat)):
        mask = listed.astype(bool)
        if mask.shape not in (shape, shape[1:]):
            raise ValueError(f"allowed is a mask of shape {mask.shape}; it must be {shape[1:]} or {shape}.")
    else:
        options = np.atleast_1d(listed).tolist()
        mask = np.zeros(shape[1], bool)
        if len(options) == shape[1] > 2 and all(isinstance(o, int | float) and o in (0, 1) for o in options):
            raise ValueError("allowed looks like a mask of 0s and 1s. Give it as booleans: astype(bool).")
        mask[[index(option) for option in options]] = True
    if not mask.any(axis=-1).all():
        raise ValueError("allowed leaves nothing to choose from.")
    return np.full(shape, mask)


def _are_flags(values: Iterable[Any]) -> bool:
    return all(isinstance(value, bool | np.bool_) for value in values)


def as_labels(arms: Any, rows: int) -> list[Any]:
    """The arms of a batch as plain Python values, one for each row."""
    labels = arms.tolist() if hasattr(arms, "tolist") else arms
    if not isinstance(labels, list | tuple | range):
        labels = [labels]
    if len(labels) != rows:
        raise ValueError(f"{len(labels)} arm(s) were given; give one for each of the {rows} row(s) of x.")
    return list(labels)


def cross_features(item: ArrayLike, user: ArrayLike) -> np.ndarray:
    """Join candidates (..., candidates, i) and their user (..., u) into i + u + u·i features a candidate.

    They are the item's, the user's, and every product of the two. Only the products let the user change
    the ranking, because the user's own features add the same amount to every candidate's score.
    """
    items = as_floats("item", item)
    users = as_floats("user", user)
    if items.ndim < 2 or users.ndim != items.ndim - 1 or users.shape[:-1] != items.shape[:-2]:
        raise ValueError(
            f"item has shape {items.shape} and user {users.shape}; "
            "they must be (..., candidates, item features) and (..., user features)."
        )
    users = np.broadcast_to(users[..., None, :], (*items.shape[:-1], users.shape[-1]))
    products = users[..., :, None] * items[..., None, :]
    width = users.shape[-1] * items.shape[-1]
    return np.concatenate([items, users, products.reshape(*items.shape[:-1], width)], axis=-1)
