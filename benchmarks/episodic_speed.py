"""The neural dictionary's speed and recall beside an Annoy index that is rebuilt, and its memory."""

import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
from annoy import AnnoyIndex

from benchmarks.output import print_table
from manyarms import NeuralDictionary
from manyarms.core.threads import limited_threads
from manyarms_models.episodic._search import nearest
from manyarms_models.extras import optional

WIDTH = 64
K = 50
BATCH = 32
CLUSTERS = 100
SPREAD = 0.3
DRIFT = 1.0
TURNS = 3
REBUILD_SHARE = 0.02
CAPACITIES = (10_000, 100_000)
ANNOY = "Annoy, 50 trees"


class Keys:
    """Clusters, whose centres wander about `DRIFT` along each axis while the store turns over once."""

    def __init__(self, capacity: int) -> None:
        self._rng = np.random.default_rng(capacity)
        self._capacity = capacity
        self._centres = self._rng.normal(size=(CLUSTERS, WIDTH))

    def draw(self, count: int) -> np.ndarray:
        noise = SPREAD * self._rng.standard_normal((count, WIDTH), np.float32)
        return (self._rng.choice(self._centres, count) + noise).astype(np.float32)

    def wander(self, added: int) -> None:
        self._centres += DRIFT * np.sqrt(added / self._capacity) * self._rng.normal(size=self._centres.shape)


class Store(Protocol):
    period: int
    """The steps in which it does all of its upkeep once."""

    def step(self, keys: np.ndarray, values: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """Add a batch, evicting, and then give the slots of each query's neighbours."""

    def held(self) -> np.ndarray: ...


class Ours:
    def __init__(self, keys: np.ndarray, index: str) -> None:
        self._memory = NeuralDictionary(len(keys), WIDTH, index=index)
        self._memory.add(keys, np.zeros(len(keys)))
        self.period = len(keys) if index == "faiss" else 4000

    def step(self, keys: np.ndarray, values: np.ndarray, queries: np.ndarray) -> np.ndarray:
        self._memory.add(keys, values)
        return self._memory.query(queries, K).indices

    def held(self) -> np.ndarray:
        return self._memory.keys.numpy(force=True)


class RebuiltAnnoy:
    """New keys wait until the next rebuild, which evicts for all of them at once."""

    def __init__(self, keys: np.ndarray, trees: int) -> None:
        self._keys = keys.copy()
        self._values = np.zeros(len(keys), np.float32)
        self._used = np.zeros(len(keys), np.int64)
        self._clock = 0
        self._waiting: list[tuple[np.ndarray, np.ndarray]] = []
        self._index = AnnoyIndex(WIDTH, "euclidean")
        self._trees = trees
        self.period = BATCH * int(np.ceil(REBUILD_SHARE * len(keys) / BATCH))
        self._build(np.arange(len(keys)))

    def step(self, keys: np.ndarray, values: np.ndarray, queries: np.ndarray) -> np.ndarray:
        self._clock += 1
        self._waiting.append((keys, values))
        if BATCH * len(self._waiting) == self.period:
            slots = np.argpartition(self._used, self.period)[: self.period]
            self._keys[slots], self._values[slots] = map(np.concatenate, zip(*self._waiting, strict=True))
            self._used[slots] = self._clock
            self._waiting = []
            self._index.unbuild()
            self._build(slots)
        found = np.array([self._index.get_nns_by_vector(query, K) for query in queries.tolist()])
        self._used[found] = self._clock
        return found

    def held(self) -> np.ndarray:
        return self._keys

    def _build(self, changed: np.ndarray) -> None:
        for slot, key in zip(changed.tolist(), self._keys[changed].tolist(), strict=True):
            self._index.add_item(slot, key)
        self._index.build(self._trees, n_jobs=1)


@dataclass
class Contender:
    store: Store
    source: Keys
    steps: int = 0
    seconds: float = 0.0
    hits: int = 0
    wanted: int = 0

    @classmethod
    def filled(cls, capacity: int, build: Callable[[np.ndarray], Store]) -> "Contender":
        source = Keys(capacity)
        return cls(build(source.draw(capacity)), source)

    def take_turn(self) -> None:
        batches = -(-self.store.period // BATCH)
        values = np.zeros(BATCH, np.float32)
        for batch in range(batches):
            self.source.wander(BATCH)
            keys = self.source.draw(BATCH)
            queries = self.source.draw(BATCH)
            began = time.process_time()
            found = self.store.step(keys, values, queries)
            self.seconds += time.process_time() - began
            if batch % max(1, batches // 16) == 0:
                truth = nearest(self.store.held(), queries, K)[0]
                self.hits += int((found[:, :, None] == truth[:, None]).sum())
                self.wanted += truth.size
        self.steps += batches * BATCH

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


def speed_rows(capacity: int) -> list[list[str]]:
    builds = {
        "exact": partial(Ours, index="exact"),
        "faiss": partial(Ours, index="faiss"),
        ANNOY: partial(RebuiltAnnoy, trees=50),
        "Annoy, 10 trees": partial(RebuiltAnnoy, trees=10),
    }
    contenders = {name: Contender.filled(capacity, build) for name, build in builds.items()}
    for _ in range(TURNS):
        for contender in contenders.values():
            contender.take_turn()
    rows = []
    for name, contender in contenders.items():
        ratio = contender.rate / contenders[ANNOY].rate
        recall = contender.hits / contender.wanted
        rows.append([f"{capacity:,}", name, f"{contender.rate:,.0f}", f"{ratio:.1f}×", f"{recall:.3f}"])
    return rows


def memory_row(capacity: int) -> list[str]:
    """Every array of the store and of its searches is numpy's, which `tracemalloc` sees."""
    source = Keys(capacity)
    tracemalloc.start()
    memory = NeuralDictionary(capacity, WIDTH)
    for batch in range(2 * capacity // BATCH):
        memory.add(source.draw(BATCH), np.zeros(BATCH))
        if batch % 100 == 99:
            memory.query(source.draw(BATCH), K)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ratio = peak / (capacity * WIDTH * 4)
    return [f"{capacity:,}", f"{peak / 2**20:.1f}", f"{ratio:.2f}"]


def main() -> None:
    optional("faiss", "This benchmark")  # its threads can be limited only once it is loaded
    with limited_threads(1):
        Contender.filled(1000, partial(Ours, index="exact")).take_turn()  # loads the compiled loops
        rows = [row for capacity in CAPACITIES for row in speed_rows(capacity)]
        header = ["keys", "store", "steps a CPU-second", f"against {ANNOY}", f"recall@{K}"]
        print_table("One evicting add and one query a step", header, rows)
        header = ["keys", "peak MiB", "against capacity × width × 4 bytes"]
        print_table("Memory of the exact store", header, [memory_row(capacity) for capacity in CAPACITIES])


if __name__ == "__main__":
    main()
