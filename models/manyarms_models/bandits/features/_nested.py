"""Nested contexts and items: checking them, and flattening them to paths and values."""

import functools
import math
import re
import reprlib
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import time, timedelta
from typing import Any, Generic, TypeAlias, TypeVar
from uuid import UUID

import numpy as np
import pandas as pd

from manyarms_models.bandits.features._values import TIMES, as_number, as_text, plain_value
from manyarms_models.checks import as_floats

Item: TypeAlias = Mapping[str, Any]
ItemId: TypeAlias = str | int

MAX_DEPTH = 16

_MAX_PATH = 500
_MAX_CACHED_ITEMS = 20_000
_T = TypeVar("_T")


def plain_tree(name: str, value: Any, depth: int = 0) -> Any:
    """Copy a nested value using only JSON types.

    Arrays and sets become lists, times become seconds, and NaN becomes `None`.

    Raises:
        ValueError: If it is nested too deeply, or holds an object of another type.
    """
    if type(value) in (str, int, bool):
        return value
    if type(value) is float:
        return value if value == value else None
    if depth > MAX_DEPTH:
        raise ValueError(f"{name[:80]} is nested more than {MAX_DEPTH} deep, the limit.")
    if isinstance(value, dict | Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError(f"{name} has a field whose name is not text.")
        return {
            key: plain_tree(f"{name[:_MAX_PATH]}.{key}", inner, depth + 1) for key, inner in value.items()
        }
    if isinstance(value, list | tuple):
        return [plain_tree(name, inner, depth + 1) for inner in value]
    if isinstance(value, set | frozenset):
        return plain_tree(name, sorted(value, key=repr), depth)
    if (
        type(value) is np.ndarray
        and value.ndim == 1
        and value.dtype.kind == "f"
        and not np.isnan(value).any()
    ):
        return value.astype(float).tolist()
    if getattr(value, "ndim", 0):
        return plain_tree(name, value.to_dict() if hasattr(value, "iloc") else value.tolist(), depth)
    if isinstance(value, UUID):
        return str(value)
    return plain_value(name, _in_seconds(value) if isinstance(value, TIMES) else value)


def nested_context(context: Any) -> dict[str, Any]:
    """Copy a context that is a dict or `None` as a `plain_tree`. A vector's entries are named by index."""
    if isinstance(context, np.ndarray) and context.ndim == 1:
        context = {str(index): value for index, value in enumerate(context.tolist())}
    tree = plain_tree("context", {} if context is None else context)
    if not isinstance(tree, dict):
        raise ValueError(f"context is a {type(context).__name__}; give a dict, which may be nested.")
    return tree


def _in_seconds(value: Any) -> float:
    """Convert a duration, a time of day or a date to seconds. A date without a zone is in UTC."""
    if isinstance(value, time):
        return 3600 * value.hour + 60 * value.minute + value.second
    if pd.isna(value):
        return math.nan
    if isinstance(value, timedelta | np.timedelta64):
        return pd.Timedelta(value).total_seconds()
    return pd.Timestamp(value).timestamp()


def leaves(tree: Any) -> Iterator[tuple[str, str | float]]:
    """Yield the dotted path and the value of each leaf of a `plain_tree`.

    Text is a category, and a float is a quantity. A vector's entries have the paths `path.0`, `path.1` and
    so on.

    Raises:
        ValueError: If a quantity is infinite or too large.
    """
    for path, value in whole_leaves(tree):
        if isinstance(value, np.ndarray):
            yield from ((f"{path}.{index}", entry) for index, entry in enumerate(value.tolist()))
        else:
            yield path, value


def whole_leaves(tree: Any, path: str = "") -> Iterator[tuple[str, str | float | np.ndarray]]:
    """Yield the same leaves as `leaves`, except that a vector with no missing entry comes as one array.

    A number is a category in a field that is named like an id, and in a list of integers without a 0.
    Any other list of numbers is a vector.
    """
    if len(path) > _MAX_PATH:  # shorten the path, since every value under it holds a copy
        path = f"{stable_hash(path)}{path[-100:]}"
    if isinstance(tree, str):
        yield path, tree
    elif isinstance(tree, dict):
        for key, inner in tree.items():
            yield from whole_leaves(inner, f"{path}.{key}" if path else key)
    elif isinstance(tree, list):
        is_vector = not _names_an_id(path) and any(type(each) in (float, bool) or each == 0 for each in tree)
        if is_vector and set(map(type, tree)) <= {int, float, bool}:
            yield path, as_floats(path, tree)
            return
        for index, member in enumerate(tree):
            if not isinstance(member, int | float):
                yield from whole_leaves(member, path)
            elif is_vector:
                yield f"{path}.{index}", as_number(path, member)
            else:
                yield path, as_text(path, member + 0)
    elif tree is not None:
        yield path, as_text(path, tree + 0) if _names_an_id(path) else as_number(path, tree)


@functools.lru_cache(maxsize=4096)
def _names_an_id(path: str) -> bool:
    return bool(re.search(r"(^|[._ -])(id|ID)s?$|[a-z](Id|ID)s?$|^Id$", path))


def stable_hash(text: str) -> int:
    """Hash a text to 32 bits, which are the same in every process and release."""
    return zlib.crc32(text.encode(errors="surrogatepass"))


class ItemCache(Generic[_T]):
    """Checks items, and caches a value computed from each item until that item changes."""

    def __init__(self) -> None:
        self._latest: dict[ItemId, tuple[dict[str, Any], _T]] = {}

    def lookup(self, items: Sequence[Item] | None, compute: Callable[[dict[str, Any]], _T]) -> list[_T]:
        """Return `compute` of each item's `plain_tree`. `compute` must not change its argument.

        Raises:
            ValueError: If there is no item, an item is not a dict or lacks an id, or two share an id.
        """
        if not isinstance(items, list | tuple) or not items:
            raise ValueError(f"items is {reprlib.repr(items)}; give a list of one or more dicts.")
        found: dict[ItemId, _T] = {}
        for item in items:
            try:
                known, value = self._latest[item["id"]]
                unchanged = bool(known == item)
            except (KeyError, IndexError, TypeError, ValueError):  # ValueError: it holds an array
                unchanged = False
            if not unchanged:
                known = _checked_item(item)
                value = compute(known)
                if len(self._latest) >= _MAX_CACHED_ITEMS:
                    self._latest.clear()
                self._latest[known["id"]] = (known, value)
            if known["id"] in found:
                raise ValueError(f"Two items have the id {reprlib.repr(known['id'])}.")
            found[known["id"]] = value
        return list(found.values())


def _checked_item(item: Any) -> dict[str, Any]:
    tree = plain_tree("item", item)
    id = tree.get("id") if isinstance(tree, dict) else None
    if not (isinstance(id, str) or (type(id) is int and abs(id) < 2**63)):
        raise ValueError(
            f"The item {reprlib.repr(item)} needs to be a dict whose id is text or a whole number."
        )
    return tree


def sparse_features(tree: Any) -> Iterator[tuple[str, float]]:
    """Yield the leaves as named numbers. A category is the feature `path=text`, with the value 1."""
    for path, value in leaves(tree):
        yield (f"{path}={value}", 1.0) if isinstance(value, str) else (path, value)


def flat_features(context: Mapping[str, Any]) -> dict[str, float]:
    """Return the `sparse_features` of a context by name. A name that occurs twice gets the sum."""
    flat: dict[str, float] = {}
    for name, value in sparse_features(plain_tree("context", context)):
        flat[name] = flat.get(name, 0.0) + value
    return flat


def merged(parts: Sequence[Mapping[str, Any]] | None) -> dict[str, Any]:
    """Merge a list of dicts into one. A key that occurs in several dicts gets the list of their values."""
    if parts and len(parts) == 1:
        return dict(parts[0])
    values: dict[str, list[Any]] = {}
    for part in parts or ():
        for name, value in part.items():
            values.setdefault(name, []).append(value)
    return {name: given[0] if len(given) == 1 else given for name, given in values.items()}


def as_item(id: ItemId, features: Mapping[str, Any]) -> dict[str, Any]:
    """Build an item from its id and features. A feature that is itself called `id` becomes `features.id`."""
    if "id" in features:
        return {**features, "id": id, "features.id": features["id"]}
    return {**features, "id": id}
