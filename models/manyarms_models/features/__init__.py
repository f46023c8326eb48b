"""Turning named fields into feature vectors."""

from manyarms_models.features._encoding import Encoding, FieldSurvey, as_text, plain_value

__all__ = ["Encoding", "FieldSurvey", "as_text", "plain_value"]
