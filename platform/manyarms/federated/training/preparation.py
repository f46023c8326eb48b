"""Loading the data in the form that the model and the loss take."""

from dataclasses import replace

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data import load_federation
from manyarms.federated.data.columns import as_classes, side_by_side, values_of
from manyarms.federated.data.federation import Federation
from manyarms.federated.settings import FedExSettings, ModelSettings
from manyarms.federated.training.losses import LabelKind, label_kind, load_loss
from manyarms_models.seeding import seeded_globals


def load_for_training(settings: FedExSettings) -> tuple[FedExSettings, Federation]:
    """Load the federation, and return it with settings whose default model suits it."""
    federation = load_federation(settings.data, settings.seed, settings.code)
    is_sequential = federation.rows.is_ragged or "alphabet" in federation.encoding
    if is_sequential and "model" not in settings.model_fields_set:
        settings = settings.model_copy(update={"model": ModelSettings(kind="lstm")})
    if settings.model.kind == "lstm":
        _check_sequences(federation)
    elif settings.model.kind is not None:
        if is_sequential:
            raise SettingError(
                "model.kind", "the inputs are text, or differ in length. Use lstm, or a model.factory."
            )
        federation = _concatenated(federation)
    with seeded_globals(settings.seed):
        kind = label_kind(load_loss(settings))
    return settings, federation if kind is None else _with_labels(federation, kind)


def _check_sequences(federation: Federation) -> None:
    x = federation.rows.x
    if len(federation.rows.inputs) > 1 or x.ndim not in (2, 3):
        raise SettingError(
            "model.kind", "lstm takes one sequence a row, of tokens or of vectors. See data.drop."
        )
    if federation.dimensions.tokens and values_of(x).min() < 0:
        raise SettingError("model.kind", "lstm takes whole numbers for tokens, which are numbered from 0.")


def _concatenated(federation: Federation) -> Federation:
    """Join all of a row's inputs into the one vector that a perceptron takes."""
    if len(federation.rows.inputs) == 1:
        return federation
    return replace(
        federation, rows=replace(federation.rows, inputs={"0": side_by_side(federation.rows.inputs.values())})
    )


def _with_labels(federation: Federation, kind: LabelKind) -> Federation:
    """Convert the targets to what one of torch's classification losses takes, whatever their dtype."""
    y = federation.rows.y
    if "target" in federation.encoding:
        raise SettingError("data.target", "model.loss classifies; name this column as label.")
    if kind == "binary":
        if federation.rows.classifies and federation.outputs > 2:
            raise SettingError(
                "model.loss", f"it is binary, but the data has {federation.outputs:,} classes."
            )
        return replace(federation, outputs=int(np.prod(y.shape[1:])))
    if federation.rows.classifies or (
        y.shape[1:2] > (1,) and np.allclose(values_of(y).sum(axis=1), 1, atol=1e-3)
    ):
        return federation  # class numbers already, or a probability for each class
    labels, classes = as_classes(y, "model.loss")
    return replace(federation, rows=replace(federation.rows, y=labels), outputs=classes)
