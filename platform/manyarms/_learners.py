"""The learners of `manyarms_models`, for `__init__.pyi`, which may only import from inside its package."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from manyarms_models import *  # noqa: F403
else:
    from manyarms_models import __getattr__  # noqa: F401
