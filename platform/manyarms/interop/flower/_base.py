"""What both strategies share: messages out, reports in, and the norm guard."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from manyarms_models import checks
from manyarms_models.federated import ClientReport, FedExPolicy, within_norm

logger = logging.getLogger(__name__)

_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "moving_mean", "moving_variance")
_COUNTS = ("num-examples", "num-validation-examples")


class _Layout:
    """Converts between an `ArrayRecord` and one flat vector."""

    def __init__(self, arrays: ArrayRecord, buffers: Collection[str]) -> None:
        self._arrays = {name: (tuple(array.shape), np.dtype(array.dtype)) for name, array in arrays.items()}
        for name in set(buffers) - self._arrays.keys():
            raise ValueError(f"buffers names {name}, but the arrays are {', '.join(self._arrays)}.")
        self._sizes = [math.prod(shape) for shape, _ in self._arrays.values()]
        flags = [
            name in buffers or name.endswith(_BATCH_NORM_BUFFERS) or dtype.kind != "f"
            for name, (_, dtype) in self._arrays.items()
        ]
        self.buffers = np.repeat(flags, self._sizes)

    def fault_of(self, arrays: ArrayRecord) -> str | None:
        """Why these are not the model's arrays, if they are not."""
        for name, (shape, _) in self._arrays.items():
            try:
                array = arrays[name].numpy()
            except (KeyError, TypeError, ValueError, EOFError):
                return f"it has no readable array {name}"
            if array.shape != shape or array.dtype.kind not in "biuf":
                return f"its {name} is no array of numbers of shape {shape}"
        return None

    def flatten(self, arrays: ArrayRecord) -> np.ndarray:
        return np.concatenate([arrays[name].numpy().ravel() for name in self._arrays], dtype=np.float64)

    def record(self, weights: np.ndarray) -> ArrayRecord:
        arrays = {}
        pieces = np.split(weights, np.cumsum(self._sizes)[:-1])
        for (name, (shape, dtype)), piece in zip(self._arrays.items(), pieces, strict=True):
            arrays[name] = Array((piece if dtype.kind == "f" else piece.round()).astype(dtype).reshape(shape))
        return ArrayRecord(arrays)


class TunedStrategy(FedAvg):
    """Sends each client its own hyperparameters, and reads the replies of `client_reply`."""

    def __init__(
        self, fedex: FedExPolicy | None, norm_guard: float, buffers: Collection[str], options: dict[str, Any]
    ) -> None:
        for name in options.keys() & {"arrayrecord_key", "configrecord_key", "train_metrics_aggr_fn"}:
            raise ValueError(f"{name} would have no effect on training, whose messages are client_reply's.")
        super().__init__(**options)
        self._fedex = fedex
        self._norm_guard = checks.number("norm_guard", norm_guard, at_least=1) if norm_guard else 0.0
        self._buffers = buffers
        self._arms: dict[int, tuple[int, ...]] = {}
        self._has_answers = False

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """As in `FedAvg`, without the replies that lack a weight or have other metrics than most do.

        Args:
            server_round: The round, from 1.
            replies: What the nodes' evaluate functions gave.

        Returns:
            The metrics, aggregated.
        """
        replies = list(replies)
        forms = [None if reply.has_error() else self._form(reply.content) for reply in replies]
        for usual, _ in Counter(filter(None, forms)).most_common(1):
            kept = []
            for reply, form in zip(replies, forms, strict=True):
                if reply.has_error() or form == usual:
                    kept.append(reply)
                else:
                    logger.warning("Node %d is left out: its metrics differ.", reply.metadata.src_node_id)
            replies = kept
        return super().aggregate_evaluate(server_round, replies)

    def _form(self, content: RecordDict) -> Hashable:
        """The names and shapes of an evaluation's metrics, or `None` if `FedAvg` cannot weigh them."""
        if len(content.metric_records) != 1:
            return None
        ((record, metrics),) = content.metric_records.items()
        if not _is_count(metrics.get(self.weighted_by_key)):
            return None
        return record, frozenset((name, np.shape(value)) for name, value in metrics.items())

    def _sample(self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid) -> list[int]:
        """The nodes that `FedAvg` would ask."""
        self._layout = _Layout(arrays, self._buffers)
        return [
            each.metadata.dst_node_id for each in super().configure_train(server_round, arrays, config, grid)
        ]

    def _messages(
        self, nodes: list[int], config: dict[str, Any] | None, **models: np.ndarray
    ) -> list[Message]:
        """With no `config`, the nodes only measure the models."""
        records = {name: self._layout.record(weights) for name, weights in models.items()}
        self._losses = [f"{name}-loss" for name in models] + ([] if config is None else ["trained-loss"])
        messages = []
        for node in nodes:
            content = RecordDict({**records})
            if config is not None:
                draw = self._fedex.sample(node) if self._fedex else None
                self._arms[node] = draw.arms if draw else ()
                content["config"] = ConfigRecord(config | (draw.config if draw else {}))
            messages.append(Message(content, dst_node_id=node, message_type=MessageType.TRAIN))
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[int, RecordDict]:
        """The replies to the latest `_messages`, by node, in order, but for failed and malformed ones.

        Raises:
            ValueError: If all are malformed, as were any before them: the fault is then the client app's.
        """
        answers = {}
        faults = []
        replies = sorted(replies, key=lambda each: each.metadata.src_node_id)
        for reply in replies:
            node = reply.metadata.src_node_id
            if reply.has_error():
                logger.warning("Node %d failed: %s", node, reply.error.reason)
            elif fault := self._fault_of(reply.content):
                faults.append(f"Node {node} {fault}.")
                logger.warning("%s It is left out.", faults[-1])
            else:
                answers[node] = reply.content
                self._has_answers = True
        if faults and len(faults) == len(replies) and not self._has_answers:
            raise ValueError(faults[0])
        return answers

    def _fault_of(self, content: RecordDict) -> str | None:
        metrics = content.metric_records.get("metrics", MetricRecord())
        missing = [name for name in self._losses if not isinstance(metrics.get(name), int | float)]
        missing += [name for name in _COUNTS if not _is_count(metrics.get(name))]
        if missing:
            return f"reported no valid {missing[0]}. Build its reply with client_reply"
        if "trained-loss" not in self._losses:
            return None
        fault = self._layout.fault_of(content.array_records.get("arrays", ArrayRecord()))
        return fault and f"sent back another model: {fault}"

    def _average(
        self, answers: dict[int, RecordDict], sent: np.ndarray
    ) -> tuple[list[ClientReport], np.ndarray | None, MetricRecord]:
        """The reports, the mean of the updates that the norm guard accepts, and counts of the others."""
        received = self._layout.flatten(self._layout.record(sent))  # as rounded to the model's own dtypes
        reports = []
        updates = {}
        for node, answer in answers.items():
            trained = self._layout.flatten(answer.array_records["arrays"])
            with np.errstate(all="ignore"):
                updates[node] = np.where(trained == received, 0, trained - received)  # a mask may hold −∞
                norm = float(np.linalg.norm(updates[node][~self._layout.buffers]))
            before, after, validation_rows, rows = figures(
                [answer], "arrays-loss", "trained-loss", "num-validation-examples", "num-examples"
            )[:, 0].tolist()
            if not np.isfinite(updates[node]).all():
                after = norm = math.nan
            reports.append(
                ClientReport(node, self._arms[node], before, after, int(validation_rows), int(rows), norm)
            )
        accepted = within_norm([report for report in reports if report.training_rows > 0], self._norm_guard)
        total = sum(report.training_rows for report in accepted)
        mean = sum(updates[report.client] * (report.training_rows / total) for report in accepted)
        counts = MetricRecord({"updates": len(reports), "left-out": len(reports) - len(accepted)})
        return reports, np.asarray(mean) if accepted else None, counts

    def _learn(self, reports: list[ClientReport]) -> dict[str, float]:
        if self._fedex is None:
            return {}
        self._fedex.update(
            [report.arms for report in reports],
            [report.before for report in reports],
            [report.after for report in reports],
            [report.validation_rows for report in reports],
        )
        traces = self._fedex.traces
        return {
            "global-loss": traces["global"][-1],
            "refine-loss": traces["refine"][-1],
            "entropy": self._fedex.entropy,
        }


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def figures(answers: Collection[RecordDict], *names: str) -> np.ndarray:
    """A row for each name, and a column for each answer."""
    return np.array(
        [[answer.metric_records["metrics"][name] for answer in answers] for name in names], np.float64
    )
