"""Offline reinforcement learning: the learners, their policies, and comparison with the logging policy."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
