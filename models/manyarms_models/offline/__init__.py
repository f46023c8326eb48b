"""Learning from logs: the offline training loop, its learners, and its evaluators."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
