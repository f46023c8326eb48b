"""Fitting the data to the model and the loss, and checking that the experiment as a whole can run."""

from dataclasses import replace

import numpy as np

from manyarms.errors import SettingError
from manyarms.federated.data import load_federation
from manyarms.federated.data.clients import as_classes
from manyarms.federated.data.columns import side_by_side, values_of
from manyarms.federated.data.federation import Federation, Roster
from manyarms.federated.settings import FedExSettings, ModelSettings
from manyarms.federated.training.losses import LabelKind, label_kind, load_loss
from manyarms_models.seeding import seeded_globals


def load_for_training(settings: FedExSettings) -> tuple[FedExSettings, Federation]:
    """The data in the form that the model and the loss take, and the settings with the data's own model."""
    federation = load_federation(settings.data, settings.seed, settings.folder)
    is_sequential = federation.is_ragged or "alphabet" in federation.encoding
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
        kind = label_kind(load_loss(settings.model.loss, settings.folder))
    return settings, federation if kind is None else _with_labels(federation, kind)


def check_roster(roster: Roster, clients_per_round: int) -> None:
    """Raise `SettingError` unless there are clients to sample, rows to validate on and rows to test on."""
    if clients_per_round > len(roster.seen):
        raise SettingError(
            "clients_per_round",
            f"it is {clients_per_round}, but there are {len(roster.seen)} clients that train.",
        )
    if roster.without_validation == len(roster.seen):
        raise SettingError(
            "data",
            "no client has enough rows to validate on, so the policy could learn nothing. "
            "Use fewer clients, or a larger validation_fraction.",
        )
    if not roster.held_out_rows["test"]:
        raise SettingError("data", "no client that trains has a test row. Use a larger test_fraction.")


def _check_sequences(federation: Federation) -> None:
    x = federation.x
    if len(federation.inputs) > 1 or x.ndim not in (2, 3):
        raise SettingError(
            "model.kind", "lstm takes one sequence a row, of tokens or of vectors. See data.drop."
        )
    if federation.dimensions.tokens and values_of(x).min() < 0:
        raise SettingError("model.kind", "lstm takes whole numbers for tokens, which are numbered from 0.")


def _concatenated(federation: Federation) -> Federation:
    """A perceptron takes all of a row's numbers as one vector."""
    if len(federation.inputs) == 1:
        return federation
    return replace(federation, inputs={"0": side_by_side(federation.inputs.values())})


def _with_labels(federation: Federation, kind: LabelKind) -> Federation:
    """One of torch's classification losses says what the targets are, whatever their dtype."""
    y = federation.y
    if "target" in federation.encoding:
        raise SettingError("data.target", "model.loss classifies; name this column as label.")
    if kind == "binary":
        if federation.classifies and federation.outputs > 2:
            raise SettingError(
                "model.loss", f"it is binary, but the data has {federation.outputs:,} classes."
            )
        return replace(federation, outputs=int(np.prod(y.shape[1:])))
    if federation.classifies or (y.shape[1:2] > (1,) and np.allclose(values_of(y).sum(axis=1), 1, atol=1e-3)):
        return federation  # class numbers already, or a probability for each class
    labels, classes = as_classes(y, "model.loss")
    return replace(federation, y=labels, outputs=classes)
