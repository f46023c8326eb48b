"""The differentiable neural dictionary."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from manyarms_models import checks
from manyarms_models.devices import resolve_device
from manyarms_models.episodic._inputs import LARGEST, as_extras, as_indices, as_rows, as_values, check_size
from manyarms_models.episodic._search import DELTA, InvertedLists, Nearest, Neighbours, kernel_mean
from manyarms_models.episodic._slots import Slots
from manyarms_models.episodic._table import Table
from manyarms_models.settings import Configured, Probability, checked_settings
from manyarms_models.state import State

Index = Literal["exact", "faiss"]


class NeuralDictionary(Table, Configured):
    """A fixed number of keys with values, searched by distance and read with gradients (Pritzel et al. 2017).

    Keys are one vector or a batch, as arrays, tensors or lists. A batch has the same effect as its rows would
    have one by one. Once the dictionary is full, a new key takes the slot of the least recently used entry.

    Args:
        capacity: The most entries that it holds.
        key_width: The length of a key.
        merge: Whether a key near a stored one updates that entry, in place of making a new one.
        merge_threshold: The distance within which keys merge.
        merge_rate: How far a merge moves the stored value towards the new one.
        index: `exact`, or `faiss` for approximate search of a large store on the CPU.
        dtype: `float32` or `float64`, by name or as torch's or numpy's.
        seed: Seeds `sample`.
        device: `cpu`, `cuda` or `auto`.

    Raises:
        ValueError: If an argument is out of range, or the store would take over 16 GiB.

    Examples:
        >>> memory = NeuralDictionary(capacity=100, key_width=2)
        >>> memory.add([[0, 0], [1, 1]], [10, 20]).tolist()
        [0, 1]
        >>> memory.query([0.9, 0.9], k=1).values.tolist()
        [20.0]
    """

    stored = ("_rng",)

    @checked_settings
    def __init__(
        self,
        capacity: int,
        key_width: int,
        *,
        merge: bool = False,
        merge_threshold: Annotated[float, Field(ge=0, le=LARGEST)] = 0.01,
        merge_rate: Probability = 0.1,
        index: Index = "exact",
        dtype: Any = "float32",
        seed: int | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        capacity = checks.whole_number("capacity", capacity, at_least=1)
        key_width = checks.whole_number("key_width", key_width, at_least=1)
        name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        self.dtype = checks.one_of("dtype", name, ("float32", "float64"))
        device = resolve_device("cpu" if index == "faiss" and device == "auto" else device)
        if index == "faiss" and (device.type, self.dtype) != ("cpu", "float32"):
            raise ValueError("The faiss index works in float32 on the CPU. For anything else, use exact.")
        check_size(capacity, key_width, np.dtype(self.dtype).itemsize)
        self._rng = np.random.default_rng(checks.seed_or_entropy(seed))
        super().__init__(capacity, key_width, np.dtype(self.dtype), device, index)

    @property
    def keys(self) -> nn.Parameter:
        """The stored keys, shaped (capacity, key_width). The first `len(self)` rows are in use."""
        return self._keys.parameter

    @property
    def values(self) -> nn.Parameter:
        """The stored values, shaped (capacity,) and indexed by slot."""
        return self._values.parameter

    def ready(self, k: int = 50) -> bool:
        """Check whether a query can be answered.

        Args:
            k: How many neighbours.

        Returns:
            Whether there are at least `k` entries.
        """
        return len(self) >= checks.whole_number("k", k, at_least=1)

    def add(self, keys: Any, values: Any, extras: Any = None) -> Any:
        """Store keys with their values.

        Args:
            keys: One key, or a batch of them.
            values: A number for each key.
            extras: JSON values or arrays to keep with each key.

        Returns:
            The slot of each key.

        Raises:
            ValueError: If a key or a value is malformed or not finite. Nothing is stored.
        """
        rows, batch = self._rows(keys)
        numbers = as_values("values", values, len(rows), self._dtype)
        slots = self._add(rows, numbers, as_extras(extras, len(rows), batch=batch))
        return slots if batch else int(slots[0])

    def query(self, keys: Any, k: int = 50, *, touch: bool = True) -> Neighbours:
        """Find the nearest entries of each key.

        Args:
            keys: One key, or a batch of them.
            k: How many neighbours.
            touch: Whether this counts as use of the entries found, which delays their eviction.

        Returns:
            Copies of the entries, nearest first.

        Raises:
            ValueError: If a key is malformed, or there are fewer than `k` entries.
        """
        rows, batch = self._rows(keys)
        slots, squared = self._find(rows, k, touch)
        if not batch:
            slots = slots[0]
            squared = squared[0]
        found: list[Any] = [self._values.read(slots), np.sqrt(squared), slots, self._keys.read(slots)]
        if isinstance(keys, Tensor):
            found = [torch.as_tensor(array, device=self.device) for array in found]
        values, distances, indices, near_keys = found
        return Neighbours(
            values, distances, indices, near_keys, None if self._extras is None else self._extras[slots]
        )

    def read(
        self, keys: Any, k: int = 50, *, delta: float = DELTA, touch: bool = True, sparse: bool = False
    ) -> Tensor:
        """Average the values of each key's nearest entries, weighted by 1 / (distance² + `delta`).

        Args:
            keys: One key, or a batch of them.
            k: How many neighbours.
            delta: Keeps the weight of an exact match finite.
            touch: Whether this counts as use of the entries found, which delays their eviction.
            sparse: Give the stored keys and values sparse gradients, as an `nn.Embedding` may, so that
                their cost does not grow with the capacity.

        Returns:
            A mean for each key. Gradients reach `keys`, `self.keys` and `self.values`.

        Raises:
            ValueError: If a key is malformed, or there are fewer than `k` entries.
        """
        rows, batch = self._rows(keys)
        delta = checks.number("delta", delta, at_least=1 / LARGEST, at_most=LARGEST)
        near_keys, near_values = self._gather(self._find(rows, k, touch)[0], sparse=sparse)
        queries = (keys if isinstance(keys, Tensor) else torch.tensor(rows)).to(near_keys)
        squared = (near_keys - queries.reshape(-1, 1, self.key_width)).square().sum(-1)
        means = kernel_mean(squared, near_values, delta)
        return means if batch else means[0]

    def step(self, rate: float) -> None:
        """Take a step of gradient descent on the keys and the values, and clear their gradients.

        Args:
            rate: The learning rate.

        Raises:
            ValueError: If the step would make a key or a value infinite or NaN. Nothing is changed.
        """
        self._take(*self._planned_step(rate))

    def zero_grad(self) -> None:
        """Clear the gradients."""
        self.keys.grad = self.values.grad = None

    def parameters(self) -> list[nn.Parameter]:
        """List the parameters, for a torch optimiser in place of `step`.

        Returns:
            The keys and the values.
        """
        return [self.keys, self.values]

    def update(self, indices: Any, keys: Any = None, values: Any = None) -> None:
        """Replace the keys, the values or both in some slots. This does not delay their eviction.

        Args:
            indices: The slots, each once.
            keys: A new key for each slot.
            values: A new value for each slot.

        Raises:
            ValueError: If a slot is empty or repeated, or the lengths differ.
        """
        slots = as_indices("slot", indices, len(self))
        if len(np.unique(slots)) < len(slots):
            raise ValueError("indices names a slot twice; give each once.")
        rows = None if keys is None else self._rows(keys)[0]
        if rows is not None and len(rows) != len(slots):
            raise ValueError(f"{len(rows)} key(s) were given; give one for each of the {len(slots)} slot(s).")
        if values is not None:
            self._values.write(slots, as_values("values", values, len(slots), self._dtype))
        if rows is not None:
            self._set_keys(slots, rows)

    def sample(self, count: int) -> np.ndarray:
        """Draw different entries uniformly. This does not delay their eviction.

        Args:
            count: The number of entries to draw.

        Returns:
            Their keys, one a row.

        Raises:
            ValueError: If there are fewer entries.
        """
        self._require(checks.whole_number("count", count, at_least=0), "count")
        return self._keys.read(self._rng.choice(len(self), count, replace=False))

    def clear(self) -> None:
        """Drop every entry. The options stay, and so do the parameters that an optimiser may hold."""
        used = np.arange(len(self))
        self.zero_grad()
        self._vacate(used)
        self.keys.data[: len(used)] = self.values.data[: len(used)] = 0
        self._slots = Slots(self.capacity)
        self._lists = self._lists and InvertedLists()

    def arguments(self) -> State:
        return {"capacity": self.capacity, "key_width": self.key_width} | super().arguments()

    def get_state(self) -> State:
        self._sync_external_writes()
        lines = "" if self._extras is None else "\n".join(text or "" for text in self._extras[: len(self)])
        return super().get_state() | {
            "extras": np.frombuffer(lines.encode(), np.uint8) if lines else None,
            "keys": self._held(self._keys).copy(),
            "values": self._held(self._values).copy(),
            "order": self._slots.order(),
            "lists": self._lists and self._lists.get_state(),
        }

    def set_state(self, state: State) -> None:
        keys = self._rows(state["keys"])[0]
        if len(keys) > self.capacity:
            raise ValueError(f"{len(keys):,} stored keys do not fit the stored capacity, {self.capacity:,}.")
        self.clear()
        slots = np.arange(len(keys))
        self._slots.restore(state["order"], len(keys))
        self._keys.write(slots, keys)
        self._values.write(slots, as_values("values", state["values"], len(keys), self._dtype))
        if state["extras"] is not None:
            texts = state["extras"].tobytes().decode().split("\n")
            if len(texts) != len(keys):
                raise ValueError("The stored extra data does not fit the stored keys.")
            self._set_extras(slots, texts)
        if self._lists:
            self._lists.restore(keys, state["lists"])
        super().set_state(state)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())
        return f"<NeuralDictionary({arguments}) with {len(self):,} entries>"

    def _rows(self, keys: Any) -> tuple[np.ndarray, bool]:
        return as_rows("keys", keys, self.key_width, self._dtype)

    def _require(self, entries: int, name: str) -> None:
        if entries > len(self):
            raise ValueError(
                f"{name} is {entries:,}, but the dictionary holds only {len(self):,} of its "
                f"{self.capacity:,} entries. Add more or ask for fewer; check first with ready({entries})."
            )

    def _find(self, keys: np.ndarray, k: int, touch: bool) -> Nearest:
        k = checks.whole_number("k", k, at_least=1)
        self._require(k, "k")
        slots, squared = self._nearest(keys, k)
        if touch:
            self._slots.use(slots[:, ::-1])
        return slots, squared
