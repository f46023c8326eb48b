"""Episodic memory: the differentiable neural dictionary, and the learners that are built on it."""

from manyarms_models.episodic._dictionary import Index, NeuralDictionary
from manyarms_models.episodic._inputs import LARGEST
from manyarms_models.episodic._nec import Diverged, Exploration, NeuralEpisodicControl, Transition
from manyarms_models.episodic._policy import Encoder, EpisodicPolicy, traceable_policy
from manyarms_models.episodic._search import Neighbours
from manyarms_models.episodic._set import NeuralDictionarySet

__all__ = [
    "LARGEST",
    "Diverged",
    "Encoder",
    "EpisodicPolicy",
    "Exploration",
    "Index",
    "Neighbours",
    "NeuralDictionary",
    "NeuralDictionarySet",
    "NeuralEpisodicControl",
    "Transition",
    "traceable_policy",
]
