"""Storing the parts of the model."""

import copy
from typing import ClassVar

from manyarms_models.state import State


class Part:
    """An object whose state is the attributes that `stored` names: JSON values and numpy arrays."""

    stored: ClassVar[tuple[str, ...]]

    def get_state(self) -> State:
        return {name: copy.copy(getattr(self, name)) for name in self.stored}

    def set_state(self, state: State) -> None:
        for name in self.stored:
            setattr(self, name, copy.copy(state[name]))
