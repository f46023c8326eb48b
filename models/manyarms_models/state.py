"""The form in which every learner and job hands out its state."""

from typing import Any, TypeAlias

State: TypeAlias = dict[str, Any]
"""JSON values and numpy arrays, nested freely, so that storing it needs no pickle."""
