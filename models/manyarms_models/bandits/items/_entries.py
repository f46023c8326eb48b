"""Reading contexts and items as hashed entries.

An entry is a row of four numbers: its hash, its quantity or NaN for a category, the hash of its field, and
its scale. A negative scale marks an entry of a long vector.
"""

import functools
import math
from array import array
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from manyarms_models.bandits.features import as_cell, stable_hash, whole_leaves, words_of

KEY, QUANTITY, FIELD, SCALE = range(4)

MAX_PRODUCTS = 10**7
"""The limit on a context's values times its candidates' values, in one ranking."""

_MAX_PRODUCTS_OF_AN_ITEM = 10**6
_MAX_ENTRIES = 5000  # the most values in one context or one item
_MAX_COMPARED = 4  # the most texts and vectors of one context or item that get similarity features
_ENTRY_BYTES = 32
_LONG_VECTOR = 16
_WORDS_IN_FULL = 6  # a longer text has the weight of this many categories
_SIMILARITY_SCALE = 3.0


class Hashed(NamedTuple):
    """A hashed context or item: its entries, and its unit vectors and word sets by path, for similarities."""

    entries: bytes
    compared: dict[str, np.ndarray | frozenset[str]]


class Entries(NamedTuple):
    """The entries of a context and of its candidates. `ends` says where each candidate's entries end."""

    context: np.ndarray
    items: np.ndarray
    ends: np.ndarray

    @classmethod
    def of(cls, context: Hashed, items: Sequence[Hashed]) -> "Entries":
        """Join the entries, and give each item its similarities to the context.

        Raises:
            ValueError: If the context times the items would have too many products.
        """
        parts = [
            item.entries + _similarities(context, item) if context.compared else item.entries
            for item in items
        ]
        ends = np.fromiter(accumulate(map(len, parts)), np.int64, len(parts)) // _ENTRY_BYTES
        decision = cls(_as_rows(context.entries), _as_rows(b"".join(parts)), ends)
        if len(decision.context) * ends[-1] > _MAX_PRODUCTS_OF_AN_ITEM:
            products = decision.products()
            if products.sum() > MAX_PRODUCTS or products.max() > _MAX_PRODUCTS_OF_AN_ITEM:
                raise ValueError(
                    f"The context's {len(decision.context):,} values times the items' {ends[-1]:,} are too "
                    f"many. The limit is {MAX_PRODUCTS:,}, and {_MAX_PRODUCTS_OF_AN_ITEM:,} for one item."
                )
        return decision

    def products(self) -> np.ndarray:
        """Count each candidate's context-by-item products. Two embeddings are never multiplied out."""
        plain = np.count_nonzero(self.context[:, SCALE] > 0)
        each = np.where(self.items[:, SCALE] > 0, len(self.context), plain)
        return np.add.reduceat(each, np.append(0, self.ends[:-1]))


def hashed(side: str, tree: Any, ignore: Collection[str], categorical: Collection[str], text: bool) -> Hashed:
    """Hash a constant and the leaves of a context or an item. The entries of long vectors come last.

    Args:
        side: `context` or `item`. It is part of every hash.
        tree: A `plain_tree`.
        ignore: Paths to leave out, with all that is under them.
        categorical: Paths whose values are read as a table's cells of text.
        text: Whether to read the words of texts, and to keep texts and vectors for comparison.

    Raises:
        ValueError: If there are too many leaves.
    """
    entries = array("d", (stable_hash(side), math.nan, stable_hash(side), 1))
    long_vectors = []
    compared: dict[str, np.ndarray | frozenset[str]] = {}
    prefixes = tuple(f"{path}." for path in ignore)
    count = 0
    for path, value in whole_leaves(tree):
        count += len(value) if isinstance(value, np.ndarray) else 1
        if count > _MAX_ENTRIES:
            raise ValueError(f"The {side} has over {_MAX_ENTRIES:,} values, the limit.")
        if prefixes and f"{path}.".startswith(prefixes):
            continue
        field = stable_hash(f"{side}\0{path}")
        if isinstance(value, np.ndarray):
            rows = _vector_entries(f"{side}\0{path}", value, is_long=text and len(value) > _LONG_VECTOR)
            if rows[0, SCALE] < 0:
                long_vectors.append(rows.tobytes())
            else:
                entries.frombytes(rows.tobytes())
            if text and len(compared) < _MAX_COMPARED and (length := np.linalg.norm(value)):
                compared[path] = value / length
        elif path in categorical:
            if cell := as_cell(path, value):
                entries.extend((stable_hash(f"{side}\0{path}\0{cell}"), math.nan, field, 1))
        elif isinstance(value, str):
            entries.extend((stable_hash(f"{side}\0{path}\0{value}"), math.nan, field, 1))
            if text and len(entries) < 4 * _MAX_ENTRIES and (words := _words(value)):
                entries.extend(_word_entries(f"{side}\0{path}\0\0", words))
                if len(compared) < _MAX_COMPARED:
                    compared[path] = frozenset(words)
        else:
            entries.extend((field, value, field, 1))
    return Hashed(b"".join([entries.tobytes(), *long_vectors]), compared)


def _words(value: str) -> list[str]:
    """Return the words of a value that has several, and none for a code or a single word."""
    words = words_of(value) if " " in value or not value.isascii() else []
    return words if len(words) > 1 else []


def _word_entries(name: str, words: list[str]) -> list[float]:
    scale = math.sqrt(min(1, _WORDS_IN_FULL / len(words)))
    field = stable_hash(name)
    return [number for word in words for number in (stable_hash(name + word), math.nan, field, scale)]


def _vector_entries(name: str, vector: np.ndarray, *, is_long: bool) -> np.ndarray:
    rows = np.ones((len(vector), 4))
    rows[:, KEY] = rows[:, FIELD] = _vector_keys(name, len(vector))
    rows[:, QUANTITY] = vector
    if is_long:
        rows[:, FIELD] = stable_hash(name)
        rows[:, SCALE] = -math.sqrt(_LONG_VECTOR / len(vector))
    return rows


@functools.lru_cache(maxsize=64)
def _vector_keys(name: str, size: int) -> np.ndarray:
    return np.array([stable_hash(f"{name}.{index}") for index in range(size)])


def _similarities(context: Hashed, item: Hashed) -> bytes:
    """Return entries with the cosine similarities between a context's texts or vectors and an item's."""
    entries = array("d")
    for our_path, ours in context.compared.items():
        for their_path, theirs in item.compared.items():
            if isinstance(ours, frozenset) and isinstance(theirs, frozenset):
                cosine = len(ours & theirs) / math.sqrt(len(ours) * len(theirs))
            elif isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray) and len(ours) == len(theirs):
                cosine = ours @ theirs
            else:
                continue
            key = stable_hash(f"similarity\0{our_path}\0{their_path}")
            entries.extend((key, cosine, key, _SIMILARITY_SCALE))
    return entries.tobytes()


def _as_rows(entries: bytes) -> np.ndarray:
    return np.frombuffer(entries).reshape(-1, 4)
