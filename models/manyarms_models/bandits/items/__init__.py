"""`ItemBandit`, which ranks items by a hashed linear model of context-item interactions."""

from manyarms_models.bandits.items._bandit import MAX_SLOTS, ItemBandit, Ranking
from manyarms_models.bandits.items._entries import MAX_PRODUCTS

__all__ = ["MAX_PRODUCTS", "MAX_SLOTS", "ItemBandit", "Ranking"]
