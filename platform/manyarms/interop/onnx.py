"""Writing a trained model as ONNX."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from manyarms.core.files import write_atomically
from manyarms.errors import InputError
from manyarms_models.exporting import Traceable
from manyarms_models.extras import optional

logger = logging.getLogger(__name__)

_OPSET = 18
_MAX_BYTES = 2**31 - 2**20  # protobuf's limit, less room for the graph


def write_onnx(model: Traceable, path: Path) -> None:
    """Write a self-contained ONNX file with a dynamic batch size. An existing file is replaced atomically."""
    onnx = optional("onnx", "Exporting")
    optional("onnxscript", "Exporting")
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists.")
    if path.exists() and path.suffix.lower() != ".onnx":
        raise InputError(f"{path} is no ONNX file by its name, so it is not replaced. Choose another name.")
    if sum(tensor.nbytes for tensor in model.module.parameters()) > _MAX_BYTES:
        raise InputError("The model takes over 2 GiB, the limit of one ONNX file.")
    axes = {0: "rows"} | dict.fromkeys(model.free_axes, torch.export.Dim.AUTO)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                model.module,
                tuple(model.example.values()),
                input_names=list(model.example),
                output_names=["action_numbers" if model.labels else model.output],
                dynamic_shapes=tuple(axes for _ in model.example),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"The network cannot be expressed in ONNX: {cause}") from error
    assert program is not None
    proto = program.model_proto
    if model.labels:
        _append_labels(onnx, proto.graph, model.labels, model.output)
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in model.metadata.items()})
    write_atomically(path, proto.SerializeToString())
    logger.info("Wrote %s, from %s to %s.", path, ", ".join(model.example), model.output)


def _append_labels(onnx: Any, graph: Any, labels: list[Any], output: str) -> None:
    """Append a node that maps action numbers to labels, because torch has no string tensors.

    The numbers remain as a second output.
    """
    is_text = any(isinstance(label, str) for label in labels)
    table = np.array(list(map(str, labels)), object) if is_text else np.array(labels)
    graph.initializer.append(onnx.numpy_helper.from_array(table, "labels"))
    graph.node.append(onnx.helper.make_node("Gather", ["labels", graph.output[0].name], [output]))
    graph.output.insert(
        0, onnx.helper.make_tensor_value_info(output, graph.initializer[-1].data_type, ["rows"])
    )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Silence the exporter's warnings about its own internals and about missing optional libraries."""
    exporter = logging.getLogger("torch.onnx")
    level = exporter.level
    exporter.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter.setLevel(level)
