"""`manyarms.federate`: runs the federated job on a model and datasets given as Python objects."""

import hashlib
import inspect
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from numbers import Number
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor, jit, nn

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.folder import RunFolder
from manyarms.core.job import Result
from manyarms.core.paths import user_path
from manyarms.core.run import checked_checkpoint
from manyarms.core.source import Source
from manyarms.distributed.local import run_to_end
from manyarms.errors import InputError
from manyarms.federated.job import FedExJob
from manyarms.federated.settings import FedExSettings, is_tuned_by_hand
from manyarms.federated.training.weights import copy_of, stored_tensors
from manyarms.federated.user_code import GIVEN

logger = logging.getLogger(__name__)

_MIN_SHARED_BYTES = 2**24


@dataclass(frozen=True)
class FederatedRun:
    """What `federate` returns.

    Attributes:
        model: A trained copy of the model, on the CPU and in evaluation mode.
        result: What the run's `result.json` holds.
        folder: The run folder, with the report, the metrics and the saved model.
    """

    model: nn.Module
    result: Result
    folder: Path


def federate(
    model: nn.Module,
    clients: Iterable[Any] | Mapping[Any, Any],
    *,
    loss: Callable[..., Any] | str | None = None,
    collator: Callable[[list[Any]], Any] | str | None = None,
    out: str | os.PathLike[str] | None = None,
    address: str | None = None,
    progress: bool = True,
    **keys: Any,
) -> FederatedRun:
    """Train a copy of a model on simulated clients, as `job: fedex` does.

    Args:
        model: Any torch module. Only its trainable part is federated, and the module itself is not changed.
        clients: Each client's dataset, in a list or in a dict by name: a torch or Hugging Face dataset, a
            `DataLoader`, a `DataFrame`, a list of rows, or a tuple or dict of arrays.
        loss: A function of (output, y) or of (model, x, y). By default it is the model's own if it takes
            `labels`, and otherwise cross-entropy or squared error.
        collator: A function from a list of rows to a batch, such as Hugging Face's data collators.
        out: The run folder; by default a new one under `runs/`. If the same call was made with this folder
            before, its run is resumed, or if it has finished, returned.
        address: The Ray cluster for `workers`, which is 0 by default.
        progress: Show progress on standard error.
        **keys: The job's keys, such as `rounds`, `train` and `privacy`. `client` may be a class, and
            `evaluation["metric"]` a function.

    Returns:
        The trained model, the result and the run folder.

    Raises:
        InputError: If a key, the model or the data is wrong, or `out` holds another run.
        RunError: If the run could not go on. The same call continues it from its last checkpoint.

    Examples:
        >>> import manyarms, torch
        >>> clients = [(x, (x[:, 0] > 0).long()) for x in torch.randn(6, 100, 4)]
        >>> run = manyarms.federate(torch.nn.Linear(4, 2), clients, rounds=10, out="signs", progress=False)
        >>> run.result["test_accuracy"] > 0.9
        True
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model is a {type(model).__name__}; it must be a torch.nn.Module.")
    if isinstance(clients, str) or not isinstance(clients, Iterable):
        raise InputError(f"clients is a {type(clients).__name__}; it must be a list or a dict of datasets.")
    trained = _working_copy(model)
    experiment = {"job": "fedex", "workers": 0} | keys
    given: dict[str, Any] = {
        "model.factory": lambda: trained,
        "data.factory": lambda: clients,
        "model.loss": loss,
    }
    given |= {"data.collator": collator, "client": experiment.pop("client", None)}
    for block, name in (("evaluation", "metric"), ("data", "collator")):
        if isinstance(inner := experiment.get(block), Mapping) and callable(inner.get(name)):
            given[f"{block}.{name}"] = inner[name]
            experiment[block] = {**inner, name: None}
    objects = {key: each for key, each in given.items() if callable(each)}
    named = {key: GIVEN if key in objects else each for key, each in given.items() if each is not None}
    values = Source.of(experiment).overridden(named).values
    source = Source({"tuner": "fedex" if is_tuned_by_hand(values) else "auto"} | values)
    with source.locating_errors():
        with _refusing_calls(model):
            job = FedExJob(source.settings(FedExSettings).with_objects(objects))
        code = {key: each for key, each in objects.items() if not key.endswith("factory")}
        job.fingerprint += hashlib.sha256(_describe([model, *code.values()]).encode()).hexdigest()
        folder, result = _run(job, None if out is None else user_path(out), address, progress)
    # The file is mapped copy-on-write, so the result takes no memory and shares none with the caller's model.
    saved = safetensors.torch.load_file(folder.path / "model.safetensors")
    for name, tensor in stored_tensors(trained).items():
        tensor.data = saved[name].to(tensor.dtype)
    return FederatedRun(trained.eval(), result, folder.path)


def _run(job: FedExJob, out: Path | None, address: str | None, progress: bool) -> tuple[RunFolder, Result]:
    was_there = out is not None and os.path.lexists(out)
    resumes = out is not None and RunFolder(out).experiment.is_file()
    folder = (
        RunFolder.open(out) if out and resumes else RunFolder.create(out, "federate", job.settings.resolved())
    )
    if resumes:
        logger.warning("%s holds a run already, so its weights are used in place of the model's own.", out)
    try:
        with folder.locked():
            if (result := folder.read_result()) is None:
                return folder, run_to_end(job, folder, address=address, progress=progress)
            checked_checkpoint(folder, Checkpoint(job.settings.defining_values(), job.fingerprint))
            return folder, result
    except InputError:
        if not resumes:
            folder.abandon(was_there=was_there)
        raise


def _describe(value: Any) -> str:
    """Describe a model's layers or a function's code as text that is the same in every process."""
    if isinstance(value, list | tuple):
        return repr(list(map(_describe, value)))
    if inspect.iscode(value):
        return _describe([value.co_code, value.co_names, value.co_consts])
    if inspect.isfunction(value):
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return _describe([value.__code__, value.__defaults__, [x for x in captured if isinstance(x, Number)]])
    if inspect.isclass(value):
        return _describe(list(filter(inspect.isfunction, vars(value).values())))
    text = repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
    if isinstance(value, nn.Module):
        options = [each for name, each in vars(value).items() if isinstance(each, float) and name[0] != "_"]
        text += _describe([type(value), options])
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _working_copy(model: nn.Module) -> nn.Module:
    """Copy a model to the CPU. Large frozen parameters are shared with the original, to save memory."""
    is_large = sum(each.nbytes for each in model.parameters() if not each.requires_grad) >= _MIN_SHARED_BYTES

    def shared(_name: str, tensor: Tensor) -> Tensor | None:
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        return tensor.detach().cpu() if is_frozen and is_large else None

    return copy_of(model, shared).cpu()


@contextmanager
def _refusing_calls(model: nn.Module) -> Iterator[None]:
    """Raise `InputError` if the copy calls the original model's layers, which would never be trained."""

    def refuse(module: nn.Module, _inputs: Any) -> None:
        raise InputError(
            f"A copy of the model still calls the original's {type(module).__name__}, as it does if a lambda "
            "or the loss refers to the model. Use a method, or a loss of (model, x, y)."
        )

    with ExitStack() as hooks:
        for module in model.modules():
            if any(each.requires_grad for each in module.parameters(recurse=False)) and not isinstance(
                module, jit.ScriptModule
            ):
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield
