"""Episodic memory: the differentiable neural dictionary, and the learners that are built on it."""

from manyarms_models.episodic._bandit import EpisodicBandit
from manyarms_models.episodic._dictionary import Index, NeuralDictionary
from manyarms_models.episodic._inputs import LARGEST
from manyarms_models.episodic._nec import Diverged, NeuralEpisodicControl, Training, Transition
from manyarms_models.episodic._neighbours import Neighbours
from manyarms_models.episodic._policy import Encoder, EpisodicPolicy
from manyarms_models.episodic._set import NeuralDictionarySet

__all__ = [
    "LARGEST",
    "Diverged",
    "Encoder",
    "EpisodicBandit",
    "EpisodicPolicy",
    "Index",
    "Neighbours",
    "NeuralDictionary",
    "NeuralDictionarySet",
    "NeuralEpisodicControl",
    "Training",
    "Transition",
]
