"""FederatedScope's policy checkpoints: `*_fedex.yaml`, and `*_pfedex.pt` for personalised policies."""

import base64
import io
import math
import pickle
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.special import log_softmax

from manyarms.core.files import write_atomically
from manyarms.core.paths import user_path
from manyarms.core.text import read_bytes
from manyarms.core.yaml_files import PlainLoader, read_yaml
from manyarms.errors import InputError, did_you_mean
from manyarms_models.federated import FedExPolicy, PFedExPolicy
from manyarms_models.settings import settings_of

_TRACES = ("entropy", "mle", "global", "refine")
_TRUNK = {"trunk.0": "EncNet.fc_layer.0", "trunk.1": "EncNet.fc_layer.2"}


def import_federatedscope(
    path: str | PathLike[str], space: Mapping[str, Any] | str | PathLike[str], **options: Any
) -> FedExPolicy | PFedExPolicy:
    """Read a FederatedScope policy checkpoint. Nothing that the file names is run.

    Args:
        path: A `*_fedex.yaml` or `*_pfedex.pt` file.
        space: The space that it was trained on, or the space's file. The checkpoint does not hold it.
        **options: The policy's options, which are not stored either. A `*_fedex.yaml` gets FederatedScope's
            default `sched`, `auto`, unless you give another.

    Returns:
        A `FedExPolicy`, or for a `*_pfedex.pt` file a `PFedExPolicy`.

    Raises:
        InputError: If the file is damaged, or does not fit the space.
        ValueError: If an option is unknown or out of range.
    """
    path = user_path(path)
    definition = space if isinstance(space, Mapping) else read_yaml(user_path(space)).value
    names = [*settings_of(PFedExPolicy if path.suffix == ".pt" else FedExPolicy), "seed"]
    for name in options.keys() - set(names):
        raise ValueError(f"This policy has no option {name}. {did_you_mean(name, names)}")
    if path.suffix == ".pt":
        return _import_personalised(path, definition, options)
    options.setdefault("sched", "auto")
    return _import_shared(path, FedExPolicy(definition, **options))


def export_federatedscope(policy: FedExPolicy, path: str | PathLike[str]) -> None:
    """Write a checkpoint, in plain YAML, that FederatedScope can restore from.

    Args:
        policy: The policy to write.
        path: The file, usually named `*_fedex.yaml`. It is replaced atomically.

    Raises:
        ValueError: If the policy is of another kind.
    """
    if not isinstance(policy, FedExPolicy):
        raise ValueError(f"Only a FedExPolicy can be exported, not a {type(policy).__name__}.")
    state = policy.get_state()
    stored = {
        "z": [logits.tolist() for logits in state["logits"]],
        "store": list(map(float, state["accumulators"])),
    }
    write_atomically(
        user_path(path), yaml.safe_dump(stored | {"stop": policy.stopped} | policy.traces).encode()
    )


class _Loader(PlainLoader):
    """A YAML loader that decodes dumped numpy scalars as plain data, without running any code."""

    def numpy_scalar(self, node: yaml.Node) -> float:
        try:
            dtype, content = node.value
            fields = {key.value: value.value for key, value in dtype.value}
            code = fields["args"][0].value
            order = fields["state"][1].value
            if not re.fullmatch(r"[<>|=][fiub][1248]", order + code):
                raise ValueError
            return np.frombuffer(base64.b64decode(content.value), order + code).item()
        except (AttributeError, LookupError, TypeError, ValueError):
            raise yaml.MarkedYAMLError(
                problem="this is no numpy number", problem_mark=node.start_mark
            ) from None


for _module in ("numpy.core", "numpy._core"):
    _Loader.add_constructor(
        f"tag:yaml.org,2002:python/object/apply:{_module}.multiarray.scalar", _Loader.numpy_scalar
    )


def _import_shared(path: Path, policy: FedExPolicy) -> FedExPolicy:
    stored = read_yaml(path, _Loader).value
    if isinstance(stored, dict) and "z" not in stored and "refine" in stored:
        raise InputError(
            f"{path}: the file has no key z, so its policy is personalised. Give the *_pfedex.pt beside it."
        )
    keys = ("z", "store", "stop", *_TRACES)
    if not isinstance(stored, dict) or any(key not in stored for key in keys):
        raise InputError(f"{path}: this is no FedEx checkpoint, which has the keys {', '.join(keys)}.")
    logits = [
        _numbers(path, "each entry of z", z)
        for z in (stored["z"] if isinstance(stored["z"], list) else [None])
    ]
    store = _numbers(path, "store", stored["store"])
    traces = {name: _numbers(path, name, stored[name]) for name in _TRACES}
    _require_sizes(path, tuple(map(len, logits)), policy.space.sizes)
    if not all(np.isfinite(values).all() for values in (*logits, store)) or (store < 0).any():
        raise InputError(
            f"{path}: z or store is not finite, as happens once a client has diverged. Start afresh."
        )
    rounds = len(traces["refine"])
    lengths = [len(store), *map(len, traces.values())]
    if lengths != [len(logits), rounds + 1, rounds + 1, rounds, rounds] or not isinstance(
        stored["stop"], bool
    ):
        raise InputError(f"{path}: stop, store and the traces do not fit together; the file is damaged.")

    total = weight = 0.0
    scores = traces["refine"] - traces["global"] if policy.diff else traces["refine"]
    for score in [] if policy.ratio else scores.tolist():  # the mean ratio does not follow from the traces
        if math.isfinite(score):
            total = policy.gamma * total + score
            weight = policy.gamma * weight + 1
    logits = [log_softmax(z) for z in logits]
    learnt = {"logits": logits, "accumulators": store.tolist(), "theta_sums": list(map(np.exp, logits))}
    history = {"baseline": [total, weight], "stopped": stored["stop"], "traces": traces}
    return FedExPolicy.from_state(policy.get_state() | learnt | history)


def _import_personalised(path: Path, space: Mapping[str, Any], options: dict[str, Any]) -> PFedExPolicy:
    codes, tensors = _read_tensors(path)
    state = PFedExPolicy(space, len(codes), **options).get_state()
    network = state["network"]
    sizes = tuple(map(len, state["theta_sums"]))
    heads = sum(bool(re.fullmatch(r"out\.\d+\.0\.weight", name)) for name in tensors)
    _require_sizes(path, tuple(len(tensors.get(f"out.{j}.0.weight", ())) for j in range(heads)), sizes)
    places: dict[str, tuple[str, str]] = {}
    for ours, theirs in _TRUNK.items():
        places |= {
            f"{theirs}.weight_{end}": (part, ours)
            for end, part in (("orig", "weights"), ("u", "left"), ("v", "right"))
        }
    for j, size in enumerate(sizes):
        places |= {f"out.{j}.0.weight": ("weights", f"head.{j}"), f"out.{j}.0.bias": ("weights", f"bias.{j}")}
        tensors.setdefault(f"out.{j}.0.bias", np.zeros(size))  # early versions had none
    for name, (part, ours) in places.items():
        network[part][ours] = _require_like(path, name, tensors.pop(name, None), network[part][ours])
    if tensors:
        raise InputError(f"{path}: policy_net has {', '.join(tensors)}, which pFedEx's network does not.")
    state["codes"] = _require_like(path, "client_encodings", codes, state["codes"])
    return PFedExPolicy.from_state(state | {"traces": {name: np.zeros(0) for name in _TRACES}})


def _read_tensors(path: Path) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    import torch

    content = io.BytesIO(read_bytes(path))
    try:
        stored = torch.load(content, map_location="cpu", weights_only=True)
        tensors = {name: tensor.detach().double().numpy() for name, tensor in stored["policy_net"].items()}
        return np.atleast_2d(stored["client_encodings"].detach().double().numpy()), tensors
    except (
        pickle.UnpicklingError,
        AttributeError,
        EOFError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ):
        raise InputError(
            f"{path}: this is no pFedEx checkpoint, with client_encodings and policy_net as plain tensors."
        ) from None


def _require_like(path: Path, name: str, found: np.ndarray | None, wanted: np.ndarray) -> np.ndarray:
    if found is None or found.shape != wanted.shape or not np.isfinite(found).all():
        raise InputError(f"{path}: {name} must be present, finite and of shape {wanted.shape}.")
    return found


def _numbers(path: Path, key: str, values: Any) -> np.ndarray:
    if not isinstance(values, list) or not all(type(value) in (int, float) for value in values):
        raise InputError(f"{path}: {key} must be a list of numbers.")
    return np.array(values, np.float64)


def _require_sizes(path: Path, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise InputError(
            f"{path}: its factors have {list(found)} choices, but the space's have {list(wanted)}. "
            "Give the space that it was trained on."
        )
