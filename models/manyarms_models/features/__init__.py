"""Turning named fields into feature vectors."""

from manyarms_models.features._encoding import MAX_CATEGORIES, Encoding, FieldSurvey
from manyarms_models.features._values import MISSING, as_text, plain_value

__all__ = ["MAX_CATEGORIES", "MISSING", "Encoding", "FieldSurvey", "as_text", "plain_value"]
