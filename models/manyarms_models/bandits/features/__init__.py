"""Turning named fields into features: vectors for flat contexts, and hashed entries for nested ones."""

from manyarms_models.bandits.features._encoding import MAX_CATEGORIES, TEXT_WIDTH, Encoding, FieldSurvey
from manyarms_models.bandits.features._nested import (
    MAX_DEPTH,
    Item,
    ItemCache,
    ItemId,
    as_item,
    leaves,
    merged,
    nested_context,
    plain_tree,
    sparse_features,
    stable_hash,
    whole_leaves,
)
from manyarms_models.bandits.features._text import is_free_text, words_of
from manyarms_models.bandits.features._values import MISSING, as_cell, as_text, plain_value

__all__ = [
    "MAX_CATEGORIES",
    "MAX_DEPTH",
    "MISSING",
    "TEXT_WIDTH",
    "Encoding",
    "FieldSurvey",
    "Item",
    "ItemCache",
    "ItemId",
    "as_cell",
    "as_item",
    "as_text",
    "is_free_text",
    "leaves",
    "merged",
    "nested_context",
    "plain_tree",
    "plain_value",
    "sparse_features",
    "stable_hash",
    "whole_leaves",
    "words_of",
]
