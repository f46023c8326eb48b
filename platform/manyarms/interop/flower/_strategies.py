"""The two strategies."""

import logging
import math
import warnings
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from manyarms.interop.flower._base import TunedStrategy, figures
from manyarms_models.federated import AutoFedPolicy, FedExPolicy
from manyarms_models.federated.losses import mean_loss
from manyarms_models.federated.lr_range import MAX_PROBES, PROBE_CLIENTS

logger = logging.getLogger(__name__)


class FedExStrategy(TunedStrategy):
    """Federated averaging in which a FedEx policy chooses each client's hyperparameters.

    Args:
        policy: It learns as the run goes on; read or save it afterwards. Its choices reach a client's
            `config` under the space's own names.
        norm_guard: Drop an update longer than this many times the round's median. 0 drops none.
        buffers: The names of arrays that no gradient trains. Integer arrays and batch norm's statistics
            count as such already.
        **options: Those of `FedAvg`, such as `fraction_train`.

    Raises:
        ValueError: If the policy is of another kind, or `norm_guard` is under 1.

    Example:
        >>> strategy = FedExStrategy(FedExPolicy({"lr": [0.01, 0.1, 1.0]}), fraction_evaluate=0.0)
    """

    def __init__(
        self, policy: FedExPolicy, *, norm_guard: float = 5.0, buffers: Collection[str] = (), **options: Any
    ) -> None:
        if not isinstance(policy, FedExPolicy):
            raise ValueError(f"policy must be a FedExPolicy, not a {type(policy).__name__}.")
        super().__init__(policy, norm_guard, buffers, options)
        self.policy = policy

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample nodes, and draw a configuration for each.

        Args:
            server_round: The round, from 1.
            arrays: The global model.
            config: What every client gets besides its draw.
            grid: The nodes.

        Returns:
            A message for each sampled node.
        """
        nodes = self._sample(server_round, arrays, config, grid)
        self._sent = self._layout.flatten(arrays)
        return self._messages(nodes, dict(config), arrays=self._sent)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Let the policy learn, and average the models that the norm guard accepts.

        Args:
            server_round: The round, from 1.
            replies: What the nodes' `client_reply` gave.

        Returns:
            The new global model, and the round's losses, entropy and counts.

        Raises:
            ValueError: If none of the first replies is from `client_reply` and holds this model.
        """
        reports, update, metrics = self._average(self._answers(replies), self._sent)
        metrics.update(self._learn(reports))
        return self._layout.record(self._sent if update is None else self._sent + update), metrics


class AutoStrategy(TunedStrategy):
    """Federated training that tunes itself: clients run plain SGD at the rate in `config["lr"]`.

    The model that Flower evaluates, and gives as the result, is the policy's averaged one.

    Args:
        policy: Its `rounds` should be Flower's `num_rounds`. One that was saved in mid-run goes on from
            there, whatever `initial_arrays` holds.
        max_probes: The most rates for the range test to try. Each takes two exchanges with the clients.
        timeout: The seconds to wait for each of those, and for the last visit.
        norm_guard: Drop an update longer than this many times the round's median. 0 drops none.
        buffers: The names of arrays that no gradient trains. Integer arrays and batch norm's statistics
            count as such already.
        **options: Those of `FedAvg`, such as `fraction_train`.

    Raises:
        ValueError: If the policy is of another kind, or `norm_guard` is under 1.

    Example:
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
        """As in Flower, but `num_rounds` defaults to the rounds that the policy has left."""
        left = max(0, self.policy.total_rounds - self.policy.rounds)
        if num_rounds not in (None, left):
            warnings.warn(
                f"num_rounds is {num_rounds}, but the policy has {left} rounds left. "
                "Its averaged model is best after exactly those.",
                stacklevel=2,
            )
        return super().start(
            grid, initial_arrays, left if num_rounds is None else num_rounds, *args, **kwargs
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Sample nodes, and send each both models and the rate. The first call runs the range test.

        Args:
            server_round: The round, from 1.
            arrays: The initial model. After the first round, only its layout is used.
            config: What every client gets besides its rate.
            grid: The nodes.

        Returns:
            A message for each sampled node.

        Raises:
            ValueError: If `config` sets `lr`, no node reports a finite loss for the initial model, or none
                trains in the range test.
        """
        if "lr" in config:
            raise ValueError("train_config sets lr, which this strategy would override. Remove it.")
        self._grid = grid
        self._nodes = self._sample(server_round, arrays, config, grid)
        if not self.policy.started:
            self._run_range_test(self._layout.flatten(arrays), dict(config))
        models = {"arrays": self.policy.live, "averaged": self.policy.averaged}
        return self._messages(self._nodes, {**config, "lr": self.policy.lr}, **models)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Vote on the rate, and step or roll back. The last round ends with a visit that only measures.

        Args:
            server_round: The round, from 1.
            replies: What the nodes' `client_reply` gave.

        Returns:
            The averaged model, and the round's rate, vote and counts.

        Raises:
            ValueError: If none of the first replies is from `client_reply` and holds this model.
        """
        policy = self.policy
        answers = self._answers(replies)
        reports, update, metrics = self._average(answers, policy.live)
        metrics.update(self._learn(reports) | {"lr": policy.lr})
        if reports and update is None:  # every client diverged
            update = np.full_like(policy.live, math.nan)
        losses = ("arrays-loss", "averaged-loss", "num-validation-examples")
        vote, action = policy.update(update, *figures(answers.values(), *losses, "trained-loss"))
        metrics.update({"vote": vote, "rolled-back": int(action in ("roll_back", "restart"))})
        if policy.rounds == policy.total_rounds:
            answers = self._exchange(self._nodes, None, arrays=policy.live, averaged=policy.averaged)
            policy.update(None, *figures(answers.values(), *losses))
        return self._layout.record(policy.averaged), metrics

    def _run_range_test(self, initial: np.ndarray, config: dict[str, Any]) -> None:
        candidates: list[int] = []

        def evaluate(weights: np.ndarray) -> float:
            answers = self._exchange(self._nodes, None, arrays=weights)
            candidates[:] = candidates or [node for node in self._nodes if node in answers]
            return mean_loss(*figures(answers.values(), "arrays-loss", "num-validation-examples"))

        def train(weights: np.ndarray, lr: float) -> np.ndarray:
            while not (
                answers := self._exchange(candidates[:PROBE_CLIENTS], config | {"lr": lr}, arrays=weights)
            ):
                del candidates[:PROBE_CLIENTS]  # silence says nothing of the rate, so ask others
                if not candidates:
                    raise ValueError("No node trained in the range test. See the nodes' own errors.")
            update = self._average(answers, weights)[1]
            return np.full_like(weights, math.nan) if update is None else update

        test = self.policy.start(
            initial, train, evaluate, buffers=self._layout.buffers, max_probes=self._max_probes
        )
        logger.info("The range test tried %d rates, and chose %.3g.", len(test.probes), test.lr)

    def _exchange(
        self, nodes: list[int], config: dict[str, Any] | None, **models: np.ndarray
    ) -> dict[int, RecordDict]:
        return self._answers(
            self._grid.send_and_receive(self._messages(nodes, config, **models), timeout=self._timeout)
        )
