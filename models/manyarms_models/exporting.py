"""A trained model as a torch module that can be traced, which is what an exporter needs."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Traceable:
    """A module from raw inputs to one output, with any scaling inside it.

    Attributes:
        module: In evaluation mode.
        example: Its positional inputs by name, with two rows each.
        output: What to call its output.
        labels: The label to report for each index that the module outputs.
        free_axes: The axes of its inputs, besides the rows, whose length may vary.
        metadata: JSON values that a user of the file needs, such as the order of the features.
    """

    module: "nn.Module"
    example: "dict[str, Tensor]"
    output: str
    labels: list[Any] | None = None
    free_axes: tuple[int, ...] = ()
    metadata: dict[str, Any] = field(default_factory=dict)
