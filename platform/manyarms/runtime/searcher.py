"""The module that older Tune checkpoints name for `KnobSearcher`."""

from manyarms.grids.searcher import KnobSearcher

__all__ = ["KnobSearcher"]
