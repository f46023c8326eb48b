"""Episodic memory: the differentiable neural dictionary, and the learners that are built on it."""

from manyarms_models.episodic._dictionary import Index, NeuralDictionary
from manyarms_models.episodic._exporting import traceable_policy
from manyarms_models.episodic._inputs import LARGEST
from manyarms_models.episodic._nec import Diverged, NECConfig, NeuralEpisodicControl, Transition
from manyarms_models.episodic._neighbours import Neighbours
from manyarms_models.episodic._policy import Encoder, EpisodicPolicy
from manyarms_models.episodic._set import NeuralDictionarySet

Training = NECConfig  # its released name

__all__ = [
    "LARGEST",
    "Diverged",
    "Encoder",
    "EpisodicPolicy",
    "Index",
    "NECConfig",
    "Neighbours",
    "NeuralDictionary",
    "NeuralDictionarySet",
    "NeuralEpisodicControl",
    "Training",
    "Transition",
    "traceable_policy",
]
