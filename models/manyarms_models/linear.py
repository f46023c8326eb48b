"""The public path of `BanditShape`, which reads a bandit's features from Gymnasium's spaces."""

from manyarms_models.bandits.linear import BanditShape

__all__ = ["BanditShape"]
