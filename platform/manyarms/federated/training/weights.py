"""Sorting a model's tensors into those that travel, those that stay with a client, and frozen ones."""

import copy
import fnmatch
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manyarms.errors import SettingError, did_you_mean

_SMALL_BUFFER = 2**16
_LARGE_LAYER = 2**16  # weights


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the dense tensors of the state dict, by their names in it."""
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if _is_dense(value)}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the dense parameters and buffers by their place in the model. A tied one appears once."""
    return {
        name: each for name, each in chain(model.named_parameters(), model.named_buffers()) if _is_dense(each)
    }


def copy_of(model: nn.Module, replacements: Callable[[str, Tensor], Tensor | None]) -> nn.Module:
    """Copy a model deeply, but use the data that `replacements` returns for a tensor, if it returns any."""
    memo: dict[int, Any] = {}
    for name, tensor in named_tensors(model).items():
        if (data := replacements(name, tensor)) is not None:
            memo[id(tensor)] = nn.Parameter(data, False) if isinstance(tensor, nn.Parameter) else data
    for module in model.modules():  # `deepcopy` refuses computed tensors, such as `weight_norm` keeps
        computed = (each for each in vars(module).values() if isinstance(each, Tensor) and not each.is_leaf)
        memo |= {id(each): each.detach() for each in computed}
    return copy.deepcopy(model, memo)


@contextmanager
def unchanged(model: nn.Module, skipped: Collection[str]) -> Iterator[None]:
    """Undo whatever the block writes into the model's parameters and buffers, except the `skipped` ones."""
    first = {
        name: each.detach().clone() for name, each in named_tensors(model).items() if name not in skipped
    }
    yield
    for name, tensor in named_tensors(model).items():
        if name in first and not torch.equal(tensor, first[name]):
            tensor.data = first[name]


@dataclass(frozen=True)
class FrozenWeights:
    """The tensors that training leaves as they are. Ray's workers on one node share one copy of them."""

    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module, trial_step: Callable[[], object]) -> "FrozenWeights":
        """Find the parameters without gradients and the large buffers that a trial step does not change."""
        stored = set(map(id, stored_tensors(model).values()))
        marks = {
            name: _mark(each)
            for name, each in named_tensors(model).items()
            if id(each) in stored and not each.requires_grad and not _is_small_buffer(each)
        }
        if marks:
            with unchanged(model, skipped=marks):
                trial_step()
        tensors = named_tensors(model)
        return cls({name: tensors[name].detach() for name in marks if _mark(tensors[name]) == marks[name]})

    @property
    def checksum(self) -> str:
        """A digest by which a resumed run knows that they are the same."""
        return str(zlib.crc32(repr([_checksum(each) for each in self.tensors.values()]).encode()))

    def attach(self, model: nn.Module) -> nn.Module:
        """Make a copy of the model use these tensors in place of its own, and return it."""
        for name, tensor in named_tensors(model).items():
            if name in self.tensors and tensor.data_ptr() != self.tensors[name].data_ptr():
                tensor.data = self.tensors[name]
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray maps numpy arrays from its shared memory, whereas it would copy tensors.
        return _from_bytes, ({name: (_bytes(t), t.dtype, t.shape) for name, t in self.tensors.items()},)


def large_frozen_layers(model: nn.Module) -> list[nn.Linear]:
    """List the linear layers that gain by `through_onednn` on this processor."""
    if not (torch.backends.mkldnn.enabled and _onednn_works()):
        return []
    layers = [each for each in model.modules() if type(each) is nn.Linear and "forward" not in vars(each)]
    return [
        each
        for each in layers
        if (each.weight.dtype, each.weight.device.type) == (torch.float32, "cpu")
        and each.weight.numel() >= _LARGE_LAYER
        and not each.weight.requires_grad
    ]


@contextmanager
def through_onednn(layers: list[nn.Linear]) -> Iterator[None]:
    """Run frozen layers through oneDNN. On AMD's processors, torch's default library is half as fast."""
    for layer in layers:
        vars(layer)["forward"] = partial(_onednn_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _onednn_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    is_plain = input.dtype == torch.float32 and _is_dense(input) and not input.is_nested
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    is_changed = torch.is_autocast_enabled("cpu") or any(each.requires_grad for each in layer.parameters())
    if not is_plain or is_traced or is_changed or input.ndim < 2 or not input.numel():
        return nn.Linear.forward(layer, input)
    bias = None if layer.bias is None else layer.bias.contiguous()  # oneDNN ignores a bias's strides
    return _FrozenProduct.apply(input.flatten(0, -2), layer.weight, bias).unflatten(0, input.shape[:-1])


@cache
def _onednn_works() -> bool:
    """Try a small product, since the operator is private to torch and may change in a later version."""
    with torch.random.fork_rng(devices=[]), suppress(AttributeError, RuntimeError):
        layer = nn.Linear(3, 2, device="cpu", dtype=torch.float32).requires_grad_(False)
        x = torch.ones(2, 3, device="cpu", dtype=torch.float32)
        is_fast = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return is_fast and torch.allclose(_onednn_forward(layer, x), layer(x), atol=1e-5)
    return False


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _FrozenProduct.apply(gradients[0], context.weight.T, None), None, None


class FlatWeights:
    """Reads and writes some of a model's tensors as one real vector, with the trainable ones first.

    A parameter of under 32 bits trains in a float32 copy, so that small steps are not rounded away.

    Args:
        model: The model.
        names: The tensors, as `named_tensors` calls them.
        extras: More tensors, which belong to no module and go last.

    Attributes:
        parameters: The trainable ones.
        masters: For each of those, the real tensor that an optimiser changes.
        received: Every tensor's real values as they were last written.
        trainable: How many numbers of the vector belong to parameters.
        size: The vector's length.
    """

    def __init__(self, model: nn.Module, names: Sequence[str], extras: Sequence[Tensor] = ()) -> None:
        tensors = named_tensors(model)
        self.parameters = [tensors[name] for name in names if tensors[name].requires_grad]
        self.masters = [_real(each) for each in self.parameters]
        self._copied = [
            (p.detach(), m) for p, m in zip(self.parameters, self.masters, strict=True) if p.itemsize < 4
        ]
        # Buffers are looked up each time, since a module may replace one instead of changing it in place.
        places = [name.rpartition(".") for name in names if not tensors[name].requires_grad]
        self._others = [(model.get_submodule(owner), name) for owner, _, name in places]
        self._extras = extras
        self.received = [each.clone() for each in self._values()]
        self.trainable = sum(each.numel() for each in self.masters)
        self.size = sum(each.numel() for each in self.received)

    def read(self) -> np.ndarray:
        """Return the weights as float64."""
        return np.concatenate([[], *(each.reshape(-1).cpu().numpy() for each in self._values())], dtype=float)

    def write(self, weights: np.ndarray) -> None:
        """Load weights into the model, and keep them as `received`."""
        pieces = (
            torch.tensor(weights).split([tensor.numel() for tensor in self.received]) if self.size else ()
        )
        for tensor, piece in zip(self.received, pieces, strict=False):
            tensor.copy_((piece if tensor.is_floating_point() else piece.round()).view(tensor.shape))
        self.undo()

    def undo(self) -> None:
        """Go back to what was last written."""
        for master, received in zip(self.masters, self.received, strict=False):
            master.copy_(received)
        self.publish()
        for tensor, received in zip(self._untrained(), self.received[len(self.masters) :], strict=True):
            (torch.view_as_real(tensor) if tensor.is_complex() else tensor).copy_(received)
            received.copy_(_real(tensor))  # as rounded, so that a buffer that stays shows no change

    def publish(self) -> None:
        """Round the float32 copies into their parameters, after an optimiser's step."""
        for parameter, master in self._copied:
            parameter.copy_(master)

    def change(self) -> Tensor:
        """Return the vector's change since the last `write`, as float32."""
        for parameter, master in self._copied:  # a user's client may have changed the parameter itself
            master.copy_(master.where(parameter == master.to(parameter.dtype), parameter))
        change = torch.empty(self.size, device=self.received[0].device)
        pieces = change.split([each.numel() for each in self.received])
        for index, (now, then, piece) in enumerate(zip(self._values(), self.received, pieces, strict=True)):
            if index < len(self.masters):
                torch.sub(now, then, out=piece.view(now.shape))
            else:  # an attention mask holds −∞, and −∞ less −∞ is no change
                piece.copy_(torch.where(now == then, 0, now.double() - then.double()).reshape(-1))
        return change

    def _untrained(self) -> list[Tensor]:
        return [*(getattr(owner, name).detach() for owner, name in self._others), *self._extras]

    def _values(self) -> list[Tensor]:
        return [*self.masters, *map(_real, self._untrained())]


def travelling_names(
    model: nn.Module, frozen: Collection[str], personal: list[str]
) -> tuple[list[str], list[str]]:
    """Name the tensors that the server holds, and those that match `personal`, in the flat weights' order."""
    tensors = named_tensors(model)
    places = {id(tensor): name for name, tensor in tensors.items()}
    trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
    stored = (places[id(tensor)] for tensor in stored_tensors(model).values() if id(tensor) in places)
    names = [name for name in dict.fromkeys([*trained, *stored]) if name not in frozen]
    kept: set[str] = set()
    for pattern in personal:
        if not (matched := {name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            advice = did_you_mean(pattern, dict.fromkeys(name.rpartition(".")[0] or name for name in trained))
            raise SettingError("personal", f"the model trains nothing named {pattern}. {advice}")
        kept |= matched
    if kept >= set(trained):
        raise SettingError(
            "personal", "it names every trainable parameter, which leaves nothing to federate."
        )
    return [name for name in names if name not in kept], [name for name in names if name in kept]


def _is_dense(value: object) -> bool:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return False
    return value.layout == torch.strided and not value.is_quantized


def _is_small_buffer(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL_BUFFER


def _real(tensor: Tensor) -> Tensor:
    """Return a view of real numbers, or a float32 copy if they have fewer bits."""
    tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor


def _bytes(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(_bytes(tensor).data)


def _mark(tensor: Tensor) -> tuple[int, ...]:
    """Return numbers that change if the tensor is written to or replaced, even by equal values."""
    return tensor.data_ptr(), tensor._version, _checksum(tensor)


def _from_bytes(arrays: dict[str, tuple[np.ndarray, torch.dtype, torch.Size]]) -> FrozenWeights:
    with warnings.catch_warnings(action="ignore"):  # that the arrays are read-only
        tensors = {
            name: torch.from_numpy(a).view(dtype).view(shape) for name, (a, dtype, shape) in arrays.items()
        }
    return FrozenWeights(tensors)
