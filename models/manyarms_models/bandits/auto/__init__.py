"""`AutoBandit`, which stacks ridge regressions, a random forest and a local Gaussian process."""

from manyarms_models.bandits.auto._bandit import AutoBandit

__all__ = ["AutoBandit"]
