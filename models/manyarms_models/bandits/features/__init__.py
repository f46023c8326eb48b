"""Turning named fields into features: vectors for flat contexts, and hashed entries for nested ones."""

from manyarms_models.bandits.features._encoding import MAX_CATEGORIES, Encoding, FieldSurvey
from manyarms_models.bandits.features._nested import (
    MAX_DEPTH,
    Item,
    ItemCache,
    ItemId,
    as_item,
    hashed_entries,
    leaves,
    merged,
    nested_context,
    plain_tree,
    sparse_features,
    stable_hash,
)
from manyarms_models.bandits.features._values import MISSING, as_text, plain_value

__all__ = [
    "MAX_CATEGORIES",
    "MAX_DEPTH",
    "MISSING",
    "Encoding",
    "FieldSurvey",
    "Item",
    "ItemCache",
    "ItemId",
    "as_item",
    "as_text",
    "hashed_entries",
    "leaves",
    "merged",
    "nested_context",
    "plain_tree",
    "plain_value",
    "sparse_features",
    "stable_hash",
]
