"""The one way to get and set the state of a learner, a job or a part of either."""

import copy
from collections import deque
from typing import Any, ClassVar, TypeAlias

import numpy as np

State: TypeAlias = dict[str, Any]
"""JSON values and numpy arrays, nested freely, so that storing it needs no pickle."""


class Stateful:
    """An object whose state is the attributes that `stored` names.

    An attribute may be a JSON value, an array, a tensor, a numpy `Generator`, a torch module or optimiser,
    an object with `get_state` and `set_state`, or a list, deque or dict of those.
    """

    stored: ClassVar[tuple[str, ...]] = ()

    def get_state(self) -> State:
        """Copy the state.

        Returns:
            JSON values and numpy arrays, which later changes to this object leave as they are.
        """
        return {name.lstrip("_"): _capture(getattr(self, name)) for name in self.stored}

    def set_state(self, state: State) -> None:
        """Replace the state.

        Args:
            state: What `get_state` returned for an object with the same settings. It is copied.
        """
        for name in self.stored:
            setattr(self, name, _restore(getattr(self, name, None), state[name.lstrip("_")]))


def _capture(value: Any) -> Any:
    """Copy a value as JSON values and arrays. Duck typing avoids importing torch."""
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if hasattr(value, "set_state"):
        return value.get_state()
    if hasattr(value, "param_groups"):
        return {str(index): _capture(slots) for index, slots in value.state_dict()["state"].items()}
    if hasattr(value, "state_dict"):
        return _capture(value.state_dict())
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy().copy()
    if isinstance(value, dict):
        return {key: _capture(item) for key, item in value.items()}
    if isinstance(value, list | tuple | deque):
        return [_capture(item) for item in value]
    return copy.copy(value)


def _restore(current: Any, stored: Any) -> Any:
    """Return the new value of an attribute. An object with a state of its own is updated in place."""
    if isinstance(current, np.random.Generator):
        current.bit_generator.state = stored
    elif hasattr(current, "set_state"):
        current.set_state(stored)
    elif hasattr(current, "param_groups"):
        slots = {int(index): _tensors(each) for index, each in stored.items()}
        current.load_state_dict(current.state_dict() | {"state": slots})
    elif hasattr(current, "state_dict"):
        weights = current.state_dict()  # it carries the layers' versions, which `load_state_dict` reads
        weights.update(_tensors(stored))
        current.load_state_dict(weights)
    elif hasattr(current, "detach"):
        return current.new_tensor(stored)
    elif isinstance(current, deque):
        return deque(copy.deepcopy(stored), current.maxlen)
    elif isinstance(current, dict) and isinstance(stored, dict):
        return {key: _restore(current.get(key), item) for key, item in stored.items()}
    elif isinstance(current, list) and isinstance(stored, list) and len(current) == len(stored):
        return list(map(_restore, current, stored))
    else:
        return copy.deepcopy(stored)
    return current


def _tensors(arrays: State) -> State:
    import torch

    return {
        name: torch.tensor(each) if isinstance(each, np.ndarray) else each for name, each in arrays.items()
    }
