"""Evaluating a policy in an environment, with the episodes shared among a pool's workers."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from manyarms.distributed.actors import ActorPool

_Worker = TypeVar("_Worker")
_Policy = TypeVar("_Policy")


def evaluate_policy(
    pool: ActorPool[_Worker],
    play: Callable[[_Worker, list[int], _Policy], np.ndarray],
    policy: _Policy,
    seeds: Sequence[int],
) -> np.ndarray:
    """The return of one episode for each seed, in their order, however many workers there are.

    `play(worker, seeds, policy)` runs on each worker, and gives what `SequentialEnv.play` does.
    """
    shares = [share.tolist() for share in np.array_split(seeds, pool.size)]
    return np.concatenate([returns for returns in pool.scatter(play, shares, policy) if len(returns)])
