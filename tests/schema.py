"""The keys that experiment files take."""

from typing import get_args, get_origin

from pydantic import BaseModel

from manyarms.core.kinds import job_type
from manyarms.core.search import TuneSettings


def _block_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_block_in, get_args(annotation))), None)


def _fields(model, prefix):
    for name, field in model.model_fields.items():
        if (block := _block_in(field.annotation)) is None:
            yield prefix + name, field
        else:
            by_name = "NAME." if get_origin(field.annotation) is dict else ""
            yield from _fields(block, f"{prefix}{name}.{by_name}")


def keys_of(kind):
    """Each dotted key that holds a value, and its pydantic field."""
    return dict(_fields(job_type(kind).settings_type, "")) | dict(_fields(TuneSettings, "tune."))
