"""`AutoFedPolicy` and FedEx as Flower strategies, and the helper that clients answer them with.

Both are subclasses of `flwr.serverapp.strategy.FedAvg`, whose sampling and federated evaluation they keep.
"""

# ruff: noqa: E402 (the extra is checked before Flower is imported)
import inspect
import json
import logging
import math
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import numpy as np

from manyarms_models import checks
from manyarms_models.extras import optional
from manyarms_models.federated import AutoFedPolicy, FedExPolicy
from manyarms_models.federated.aggregation import Reports, mean_loss
from manyarms_models.federated.range_test import MAX_PROBES, PROBE_CLIENTS

optional("flwr", "manyarms.interop.flower")

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

__all__ = ["AutoStrategy", "FedExStrategy", "client_reply"]

logger = logging.getLogger(__name__)

_BATCH_NORM_BUFFERS = ("running_mean", "running_var", "moving_mean", "moving_variance")
_COUNTS = ("num-examples", "num-validation-examples")
_AS_JSON = "choices-as-json"  # the key for values that a ConfigRecord cannot hold
_PRIVACY_WRAPPERS = ("DifferentialPrivacy", "LocalDpMod")


def client_reply(
    message: Message,
    *,
    train: Callable[[ArrayRecord, dict[str, Any]], ArrayRecord],
    validate: Callable[[ArrayRecord], float],
    training_rows: int,
    validation_rows: int,
) -> Message:
    """Answer a training message from either strategy. Call it in your `ClientApp`'s train function.

    Args:
        message: The message that the function received.
        train: `train(arrays, config)` trains from those weights and gives the new ones. `config` holds the
            server's `train_config`, the hyperparameters chosen for this client, and `server-round`.
        validate: `validate(arrays)` gives the mean loss of those weights on the client's validation rows.
        training_rows: How many rows `train` uses: the client's weight in the average.
        validation_rows: How many rows `validate` uses. With 0, it is never called.

    Returns:
        The reply to send.

    Raises:
        ValueError: Under Flower's `LocalDpMod`, because the losses would leave the client without noise.
    """
    _refuse_privacy_wrappers()

    def loss(arrays: ArrayRecord) -> float:
        return float(validate(arrays)) if validation_rows else math.nan

    received = message.content.array_records
    losses = {f"{name}-loss": loss(received[name]) for name in ("arrays", "averaged") if name in received}
    reply = RecordDict()
    if "config" in message.content:  # without a config, the server only wants the losses
        config: dict[str, Any] = dict(message.content.config_records["config"])
        config |= json.loads(config.pop(_AS_JSON, "{}"))
        reply["arrays"] = train(received["arrays"], config)
        losses["trained-loss"] = loss(reply.array_records["arrays"])
    counts = {"num-examples": int(training_rows), "num-validation-examples": int(validation_rows)}
    reply["metrics"] = MetricRecord({**losses, **counts})
    return Message(reply, reply_to=message)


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
        """Describe how `arrays` differ from the model's layout, or return `None` if they match it."""
        for name, (shape, _) in self._arrays.items():
            try:
                array = arrays[name].numpy()
            except (KeyError, TypeError, ValueError, EOFError):
                return f"it has no readable array {name}"
            if array.shape != shape or array.dtype.kind not in "biuf":
                return f"its {name} is not an array of numbers of shape {shape}"
        return None

    def flatten(self, arrays: ArrayRecord) -> np.ndarray:
        return np.concatenate([arrays[name].numpy().ravel() for name in self._arrays], dtype=np.float64)

    def rounded(self, weights: np.ndarray) -> np.ndarray:
        """Round weights to the model's own dtypes, as sending them does."""
        return self.flatten(self.record(weights))

    def record(self, weights: np.ndarray) -> ArrayRecord:
        arrays = {}
        pieces = np.split(weights, np.cumsum(self._sizes)[:-1])
        for (name, (shape, dtype)), piece in zip(self._arrays.items(), pieces, strict=True):
            arrays[name] = Array((piece if dtype.kind == "f" else piece.round()).astype(dtype).reshape(shape))
        return ArrayRecord(arrays)


class _TunedStrategy(FedAvg):
    """Sends each client its own hyperparameters, and reads the replies of `client_reply`."""

    _sent: np.ndarray

    def __init__(
        self, fedex: FedExPolicy | None, norm_guard: float, buffers: Collection[str], options: dict[str, Any]
    ) -> None:
        for name in options.keys() & {"arrayrecord_key", "configrecord_key", "train_metrics_aggr_fn"}:
            raise ValueError(f"Remove {name}: this strategy reads the replies that client_reply builds.")
        super().__init__(**options)
        for factor in fedex.space.factors if fedex else ():
            for choice in factor.choices:
                _as_config(choice)
        self._fedex = fedex
        self._norm_guard = checks.number("norm_guard", norm_guard, at_least=1) if norm_guard else 0.0
        self._buffers = buffers
        self._arms: dict[int, tuple[int, ...]] = {}
        self._has_answers = False

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample nodes as `FedAvg` does, and send each the model and its own hyperparameters.

        Args:
            server_round: The round, from 1.
            arrays: The global model.
            config: What every client gets besides its hyperparameters.
            grid: The nodes.

        Returns:
            A message for each sampled node.

        Raises:
            ValueError: Under a privacy wrapper. For `AutoStrategy` also if `config` sets `lr`, no node
                reports a finite loss for the initial model, or none trains in the range test.
        """
        _refuse_privacy_wrappers()
        self._grid = grid
        self._layout = _Layout(arrays, self._buffers)
        messages = super().configure_train(server_round, arrays, config, grid)
        self._nodes = [message.metadata.dst_node_id for message in messages]
        return self._begin_round(server_round, self._layout.flatten(arrays), dict(config))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Give the nodes' losses to the tuner, and update the model by their mean update.

        Updates that the norm guard finds too large are left out of the mean.

        Args:
            server_round: The round, from 1.
            replies: What the nodes' `client_reply` gave.

        Returns:
            The new global model, and the round's counts, losses and, for `AutoStrategy`, rate and vote.

        Raises:
            ValueError: If none of the first replies is from `client_reply` and holds this model.
        """
        answers = self._answers(replies)
        reports, update, metrics = self._average(answers, self._sent)
        if fedex := self._fedex:
            arms = [self._arms[node] for node in answers]
            fedex.update(arms, reports.before, reports.after, reports.validation_rows)
            metrics.update({f"{name}-loss": fedex.traces[name][-1] for name in ("global", "refine")})
            metrics["entropy"] = fedex.entropy
        return self._layout.record(self._end_round(answers, update, metrics)), metrics

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        """Aggregate as `FedAvg` does, but skip replies with no weight or other metrics than the majority.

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
        """Return the metrics' names and shapes, or `None` if `FedAvg` cannot weigh them."""
        if len(content.metric_records) != 1:
            return None
        ((record, metrics),) = content.metric_records.items()
        if not _is_count(metrics.get(self.weighted_by_key)):
            return None
        return record, frozenset((name, np.shape(value)) for name, value in metrics.items())

    @abstractmethod
    def _begin_round(self, server_round: int, weights: np.ndarray, config: dict[str, Any]) -> list[Message]:
        """Set `_sent`, the weights that clients train from, and build the messages to `_nodes`."""

    @abstractmethod
    def _end_round(
        self, answers: dict[int, RecordDict], update: np.ndarray | None, metrics: MetricRecord
    ) -> np.ndarray:
        """Apply the mean update, add to `metrics`, and return the weights that Flower should evaluate."""

    def _messages(
        self, nodes: list[int], config: dict[str, Any] | None, **models: np.ndarray
    ) -> list[Message]:
        """Build a message for each node. Without `config`, the nodes only evaluate and do not train."""
        records = {name: self._layout.record(weights) for name, weights in models.items()}
        self._losses = [f"{name}-loss" for name in models] + ([] if config is None else ["trained-loss"])
        messages = []
        for node in nodes:
            content = RecordDict({**records})
            if config is not None:
                draw = self._fedex.sample(node) if self._fedex else None
                self._arms[node] = draw.arms if draw else ()
                content["config"] = ConfigRecord(config | _as_config(draw.config if draw else {}))
            messages.append(Message(content, dst_node_id=node, message_type=MessageType.TRAIN))
        return messages

    def _answers(self, replies: Iterable[Message]) -> dict[int, RecordDict]:
        """Return the valid replies to the latest `_messages` by node, without failed or malformed ones.

        Raises:
            ValueError: If every reply is malformed and no node has answered yet, which points to the client
                app.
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
    ) -> tuple[Reports, np.ndarray | None, MetricRecord]:
        """Return the nodes' reports, the mean of the updates that pass the norm guard, and update counts."""
        received = self._layout.rounded(sent)
        updates = []
        norms = []
        for answer in answers.values():
            trained = self._layout.flatten(answer.array_records["arrays"])
            with np.errstate(all="ignore"):
                updates.append(np.where(trained == received, 0, trained - received))  # a mask may hold −∞
                norm = np.linalg.norm(updates[-1][~self._layout.buffers])
            norms.append(norm if np.isfinite(updates[-1]).all() else math.nan)
        names = ("arrays-loss", "trained-loss", "num-validation-examples", "num-examples")
        reports = Reports(*_figures(answers.values(), *names), np.array(norms))  # type: ignore[call-arg]
        reports.after[np.isnan(reports.norm)] = math.nan
        shares = reports.shares(reports.guarded(self._norm_guard))
        mean = sum(update * share for update, share in zip(updates, shares, strict=True) if share)
        counts = MetricRecord({"updates": len(updates), "left-out": int((shares == 0).sum())})
        return reports, np.asarray(mean) if shares.any() else None, counts


class FedExStrategy(_TunedStrategy):
    """Federated averaging in which a FedEx policy chooses each client's hyperparameters.

    Args:
        policy: It learns as the run goes on; read or save it afterwards. Its choices reach a client's
            `config` under the space's own names.
        norm_guard: Drop an update whose norm exceeds this multiple of the round's median norm. 0 drops none.
        buffers: The names of arrays that no gradient trains. Integer arrays and batch norm's statistics
            count as such already.
        **options: Those of `FedAvg`, such as `fraction_train`.

    Raises:
        ValueError: If the policy is of another kind, or `norm_guard` is under 1.

    Examples:
        >>> strategy = FedExStrategy(FedExPolicy({"lr": [0.01, 0.1, 1.0]}), fraction_evaluate=0.0)
    """

    def __init__(
        self, policy: FedExPolicy, *, norm_guard: float = 5.0, buffers: Collection[str] = (), **options: Any
    ) -> None:
        if not isinstance(policy, FedExPolicy):
            raise ValueError(f"policy must be a FedExPolicy, not a {type(policy).__name__}.")
        super().__init__(policy, norm_guard, buffers, options)
        self.policy = policy

    def _begin_round(self, server_round: int, weights: np.ndarray, config: dict[str, Any]) -> list[Message]:
        self._sent = weights
        return self._messages(self._nodes, config, arrays=weights)

    def _end_round(
        self, answers: dict[int, RecordDict], update: np.ndarray | None, metrics: MetricRecord
    ) -> np.ndarray:
        return self._sent if update is None else self._sent + update


class AutoStrategy(_TunedStrategy):
    """Federated training that tunes itself: clients train at the rate in `config["lr"]`.

    They run plain SGD, or if the policy has other `optimizers`, the one in `config["optimizer"]`.
    The model that Flower evaluates, and gives as the result, is the policy's averaged one.

    Args:
        policy: The tuner, whose `rounds` should equal Flower's `num_rounds`. A policy saved in mid-run
            resumes from there, whatever `initial_arrays` holds.
        max_probes: The most learning rates that the range test tries. Each takes three exchanges with the
            clients.
        timeout: The seconds to wait for each of those exchanges, and for the final evaluation.
        norm_guard: Drop an update whose norm exceeds this multiple of the round's median norm. 0 drops none.
        buffers: The names of arrays that no gradient trains. Integer arrays and batch norm's statistics
            count as such already.
        **options: Those of `FedAvg`, such as `fraction_train`.

    Raises:
        ValueError: If the policy is of another kind, or `norm_guard` is under 1.

    Examples:
        >>> strategy = AutoStrategy(AutoFedPolicy(rounds=50), fraction_train=0.2, fraction_evaluate=0.0)
    """

    def __init__(
        self,
        policy: AutoFedPolicy,
        *,
        max_probes: int = MAX_PROBES,
        timeout: float = 3600,
        norm_guard: float = 5.0,
        buffers: Collection[str] = (),
        **options: Any,
    ) -> None:
        if not isinstance(policy, AutoFedPolicy) or not isinstance(policy.fedex, FedExPolicy | None):
            raise ValueError("policy must be an AutoFedPolicy, with no personalised policy inside.")
        super().__init__(policy.fedex, norm_guard, buffers, options)
        self.policy = policy
        self._max_probes = max_probes
        self._timeout = timeout

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run as in Flower, but `num_rounds` defaults to the rounds that the policy has left."""
        left = max(0, self.policy.total_rounds - self.policy.rounds)
        if num_rounds not in (None, left):
            warnings.warn(
                f"num_rounds is {num_rounds}, but the policy has {left} rounds left. "
                "Its averaged model is best after exactly that many rounds.",
                stacklevel=2,
            )
        return super().start(
            grid, initial_arrays, left if num_rounds is None else num_rounds, *args, **kwargs
        )

    def _begin_round(self, server_round: int, weights: np.ndarray, config: dict[str, Any]) -> list[Message]:
        """Build messages with the live model, the averaged model and the learning rate.

        The first call runs the learning-rate range test.
        """
        if "lr" in config:
            raise ValueError("train_config sets lr, which this strategy would override. Remove it.")
        if server_round > 1 and self._has_answers:
            returned = self._layout.rounded(self.policy.averaged)
            if not np.array_equal(weights, returned, equal_nan=True):
                raise ValueError(
                    "A wrapper changed the model, as for privacy, but this strategy sends out its own."
                )
        if not self.policy.started:
            self._run_range_test(weights, config)
        self._sent = self.policy.live
        config |= self._choice(self.policy.lr)
        return self._messages(self._nodes, config, arrays=self._sent, averaged=self.policy.averaged)

    def _end_round(
        self, answers: dict[int, RecordDict], update: np.ndarray | None, metrics: MetricRecord
    ) -> np.ndarray:
        """Give the nodes' losses to the tuner, which adjusts the learning rate and steps or rolls back.

        After the last round, the nodes evaluate the final models without training.
        """
        policy = self.policy
        metrics["lr"] = policy.lr
        if answers and update is None:  # every client diverged
            update = np.full_like(self._sent, math.nan)
        losses = ("arrays-loss", "averaged-loss", "num-validation-examples")
        vote, action = policy.update(update, *_figures(answers.values(), *losses, "trained-loss"))
        metrics.update({"vote": vote, "rolled-back": int(action in ("roll_back", "restart"))})
        if policy.rounds == policy.total_rounds:
            answers = self._exchange(self._nodes, None, arrays=policy.live, averaged=policy.averaged)
            policy.update(None, *_figures(answers.values(), *losses))
        return policy.averaged

    def _choice(self, lr: float) -> dict[str, Any]:
        named = {} if self.policy.optimizers == ["sgd"] else {"optimizer": self.policy.optimizer}
        return {"lr": lr, **named}

    def _run_range_test(self, initial: np.ndarray, config: dict[str, Any]) -> None:
        candidates: list[int] = []
        first: dict[int, np.ndarray] = {}  # each node's loss with the initial model, and its validation rows

        def evaluate(weights: np.ndarray) -> float:
            """Return the initial loss plus the nodes' mean change, so that a missing node causes no bias."""
            answers = self._insist(list(first) or self._nodes, None, weights)
            losses = _figures(answers.values(), "arrays-loss", "num-validation-examples")
            if not first:
                first.update(zip(answers, losses.T, strict=True))
                candidates.extend(node for node in self._nodes if node in answers)
            changes = losses[0] - np.array([first[node][0] for node in answers])
            return mean_loss(*np.reshape(list(first.values()), (-1, 2)).T) + mean_loss(changes, losses[1])

        def train(weights: np.ndarray, lr: float) -> np.ndarray:
            chosen = config | self._choice(lr)
            while not (answers := self._insist(candidates[:PROBE_CLIENTS], chosen, weights)):
                del candidates[:PROBE_CLIENTS]  # a missing reply says nothing of the rate; ask others
                if not candidates:
                    raise ValueError("No node trained in the range test. See the nodes' own errors.")
            update = self._average(answers, weights)[1]
            return np.full_like(weights, math.nan) if update is None else update

        test = self.policy.start(
            initial, train, evaluate, buffers=self._layout.buffers, max_probes=self._max_probes
        )
        logger.info("The range test tried %d rates, and chose %.3g.", len(test.probes), test.lr)

    def _insist(
        self, nodes: list[int], config: dict[str, Any] | None, weights: np.ndarray
    ) -> dict[int, RecordDict]:
        """Send a request, and repeat it once to the nodes that did not answer.

        The range test compares the results of its exchanges, so they should come from the same nodes.
        """
        answers = self._exchange(nodes, config, arrays=weights)
        if missing := [node for node in nodes if node not in answers]:
            answers |= self._exchange(missing, config, arrays=weights)
        return dict(sorted(answers.items()))

    def _exchange(
        self, nodes: list[int], config: dict[str, Any] | None, **models: np.ndarray
    ) -> dict[int, RecordDict]:
        messages = self._messages(nodes, config, **models)
        return self._answers(self._grid.send_and_receive(messages, timeout=self._timeout))


def _is_count(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _figures(answers: Collection[RecordDict], *names: str) -> np.ndarray:
    """Return the named metrics as an array, with a row for each name and a column for each reply."""
    return np.array(
        [[answer.metric_records["metrics"][name] for answer in answers] for name in names], np.float64
    )


def _as_config(choices: dict[str, Any]) -> dict[str, Any]:
    """Move the values that a `ConfigRecord` cannot hold, such as `None`, into one JSON text."""
    others = {}
    for name, value in choices.items():
        try:
            ConfigRecord({name: value})
        except (TypeError, ValueError, OverflowError):
            others[name] = value
    plain = {name: value for name, value in choices.items() if name not in others}
    try:
        return plain | ({_AS_JSON: json.dumps(others)} if others else {})
    except TypeError:
        raise ValueError(
            f"The space's {', '.join(others)} cannot be sent to a node; use JSON values."
        ) from None


def _refuse_privacy_wrappers() -> None:
    """Raise `ValueError` if one of Flower's privacy wrappers is among the callers."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for cls in type(frame.f_locals.get("self")).__mro__:
            if cls.__module__.startswith("flwr.") and cls.__name__.startswith(_PRIVACY_WRAPPERS):
                raise ValueError(
                    f"This cannot run under the privacy wrapper {cls.__name__}: tuning uses the nodes' exact "
                    "losses, to which the wrapper adds no noise. Tune with job: fedex and privacy, "
                    "and wrap Flower's FedAvg."
                )
