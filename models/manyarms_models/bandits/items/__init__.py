"""The bandit for items with features: a hashed model of how context and item go together."""

from manyarms_models.bandits.items._bandit import MAX_SLOTS, ItemBandit, Ranking
from manyarms_models.bandits.items._entries import MAX_PRODUCTS

__all__ = ["MAX_PRODUCTS", "MAX_SLOTS", "ItemBandit", "Ranking"]
