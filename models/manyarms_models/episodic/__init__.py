"""Episodic memory: the differentiable neural dictionary, and the learners that are built on it."""

from manyarms_models.episodic._dictionary import NeuralDictionary
from manyarms_models.episodic._neighbours import Neighbours
from manyarms_models.episodic._set import NeuralDictionarySet

__all__ = ["Neighbours", "NeuralDictionary", "NeuralDictionarySet"]
