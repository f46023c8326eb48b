"""The learning algorithms of manyarms, which take and return arrays. Only `rllib` needs Ray."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
