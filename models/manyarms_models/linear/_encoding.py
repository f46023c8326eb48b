"""The module that older pickles name for `Encoding`."""

from manyarms_models.features import Encoding

__all__ = ["Encoding"]
