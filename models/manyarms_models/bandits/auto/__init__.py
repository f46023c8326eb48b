"""The bandit without settings: ridges, a forest and a local Gaussian process, stacked."""

from manyarms_models.bandits.auto._bandit import AutoBandit

__all__ = ["AutoBandit"]
