"""A private run: its budget, and the noisy form of everything that the server learns from the clients."""

import math
import warnings
from typing import Any

import numpy as np
import pandas as pd

from manyarms.core.job import Metrics, Result
from manyarms.errors import SettingError, as_setting_error
from manyarms.federated.data.encoding import ReadRows
from manyarms.federated.data.federation import Federation
from manyarms.federated.rounds import AutoRounds, FedExRounds, Outcome, Rounds
from manyarms.federated.settings import FedExSettings
from manyarms.federated.worker import Assignments
from manyarms.tables.tables import listed
from manyarms_models.federated import Decision, RangeTest
from manyarms_models.federated.aggregation import Reports
from manyarms_models.federated.privacy import VOTES, PrivateAggregator, noise_multiplier, on_log_grid
from manyarms_models.federated.range_test import usual_rate

_LOG_NORMS = np.arange(-8, 8.1, 0.25)
_RATES = np.arange(-2, 1.6, 0.5)  # decades from the optimiser's usual rate
_SGD_RATES = np.arange(-5, 1.6, 0.5)
_MAX_GROWTH = 3
_RATE_FACTOR = 1 / 3  # the rate that is best for one client is too high for their average
_PASSES = 3  # each centres the numbers more exactly, as a year needs, and finds rarer categories
_ROUNDS_PER_SAMPLE = 30
_MAX_SAMPLES = 10
_ROWS_PER_CLIENT = 16
_WIDENING = 1.4  # a histogram loses its thin tails to the noise, and so understates the deviation
_LIMIT = 5.0  # in deviations: a noisy scale does not show rare values, however large they are
_THRESHOLDS_SHARE = 0.1  # of delta
_COVERED_KEYS = {"tuner", "rounds", "stopped_early", "clients", "privacy", "best_config", "usual_config"}
_COVERED_KEYS |= {"optimizer", "lr", "initial_lr", "range_test", "roll_backs", "restarts", "entropy", "mle"}


class Budget:
    """Shares a run's privacy budget equally among all the samples of clients that it will draw.

    Besides its rounds, a run pays for its first clipping norm, under `auto` for its first rate, and for a
    table's encoding.

    Attributes:
        aggregator: Draws the samples and adds the noise.
    """

    def __init__(self, settings: FedExSettings, federation: Federation) -> None:
        assert settings.privacy is not None
        assert settings.clients_per_round is not None
        self._delta = settings.privacy.delta
        self._seen = federation.roster.seen
        self._sampling_rate = settings.clients_per_round / len(self._seen)
        if self._delta >= 1 / len(self._seen):
            warnings.warn(
                f"A privacy.delta of 1 / {len(self._seen):,} or more allows a whole client to be exposed. "
                f"Use one well under that, such as {0.01 / len(self._seen):.0e}.",
                stacklevel=1,
            )
        columns = federation.encoding.get("features", [])
        self._texts = [place for place, column in enumerate(columns) if "categories" in column]
        self._numbers = [place for place, column in enumerate(columns) if "mean" in column]
        if settings.data.standardize is False or (settings.data.builtin and not settings.data.standardize):
            self._numbers = []
        self._target = len(columns)
        self._numbers += [self._target] if "target" in federation.encoding else []
        self._samples = int(np.clip(round(settings.rounds / _ROUNDS_PER_SAMPLE), 1, _MAX_SAMPLES))
        surveys = _PASSES * self._samples * (bool(self._texts) + bool(self._numbers))
        steps = settings.rounds + (2 if settings.tuner == "auto" else 1) + surveys
        delta = self._delta * (1 - _THRESHOLDS_SHARE * bool(surveys))
        with as_setting_error("privacy"):
            noise, self._epsilon = noise_multiplier(
                settings.privacy.epsilon, delta, self._sampling_rate, steps
            )
        self.aggregator = PrivateAggregator(noise, len(self._seen), self._sampling_rate)

    def encoding(self, exact: dict[str, Any], read: ReadRows) -> dict[str, Any]:
        """Fit a table's encoding to noisy histograms. Only its columns and classes come from `exact`."""
        scales = self._scales(read)
        categories = self._categories(read)
        features = []
        for place, column in enumerate(exact["features"]):
            fitted: dict[str, Any] = {"categories": categories.get(place, [])}
            if "mean" in column:
                fitted = {"mean": 0.0, "scale": 1.0} | (
                    scales[place] | {"limit": _LIMIT} if place in scales else {}
                )
                fitted["missing"] = fitted["mean"]
            features.append({"column": column["column"], **fitted, "from_file": True})
        if not any("mean" in each or each["categories"] for each in features):
            raise SettingError("privacy", "no category is common enough to be used. It takes more clients.")
        names = [*(each["column"] for each in features), "the target"]
        if unknown := sorted({*self._texts, *self._numbers} - {*scales, *categories}):
            warnings.warn(
                f"There are too few clients to learn the scale or the categories of "
                f"{listed([names[place] for place in unknown])} privately. Such numbers stay unscaled, and "
                "such text is left out. Use more clients, or encode the rows in a data.factory.",
                stacklevel=1,
            )
        if "classes" in exact:
            return {"features": features, "classes": exact["classes"]}
        return {"features": features, "target": scales.get(self._target, {"mean": 0.0, "scale": 1.0})}

    def result(self, result: Result, artifacts: list[str], encoding: dict[str, Any]) -> Result:
        """Describe the guarantee: its strength, and which of these keys and files it covers."""
        covered = ("model", "policy", "adapter", *["encoding"] * ("features" in encoding))
        public = ["the number of clients", "the numbers of features, classes and tokens"]
        if "features" in encoding:
            public[1] = "the table's columns, whether each holds numbers, text or ids, and its classes"
        elif encoding:
            public.append("the alphabet in encoding.json")
        return {
            "epsilon": self._epsilon,
            "delta": self._delta,
            "noise_multiplier": self.aggregator.update_noise,
            "sampling_rate": self._sampling_rate,
            "clip": self.aggregator.clip,
            "covered": [name for name in artifacts if name.startswith(covered)],
            "not_covered": sorted(result.keys() - _COVERED_KEYS),
            "public": public,
        }

    def _scales(self, read: ReadRows) -> dict[int, dict[str, float]]:
        """Estimate means and deviations with no known bounds, from the distances to the last estimate."""
        scales: dict[int, dict[str, float]] = {}
        for _ in range(_PASSES if self._numbers else 0):
            cells, clients = self._survey(read, self._numbers)
            centres = {place: scales.get(place, {}).get("mean", 0.0) for place in self._numbers}
            distances = cells.assign(value=cells["value"] - cells["column"].map(centres))
            for place, counts in self._histograms(on_log_grid(distances), clients).items():
                mean, square = (np.average(counts.index**power, weights=counts) for power in (1, 2))
                scale = _WIDENING * math.sqrt(square) or 1.0
                # If one value dominates, only its own bins pass, and they measure the last pass's error. A
                # feature is then clipped, but a target would become huge, so it keeps its earlier scale.
                is_spread = counts.index.min() < 0 < counts.index.max()
                if place == self._target and place in scales and not is_spread:
                    scale = scales[place]["scale"]
                scales[place] = {"mean": centres[place] + float(mean), "scale": scale}
        return scales

    def _categories(self, read: ReadRows) -> dict[int, list[str]]:
        """List the categories that enough clients have. Clients spend no weight on those found already."""
        found: dict[int, list[str]] = {}
        for _ in range(_PASSES if self._texts else 0):
            cells, clients = self._survey(read, self._texts)
            pairs = zip(cells["column"], cells["value"], strict=True)
            new = cells.loc[[value not in found.get(place, ()) for place, value in pairs]].drop_duplicates()
            for place, counts in self._histograms(new.assign(weight=1.0), clients).items():
                found[place] = sorted([*found.get(place, ()), *counts.index])
        return found

    def _survey(self, read: ReadRows, places: list[int]) -> tuple[pd.DataFrame, np.ndarray]:
        """Draw samples of clients. Return some cells of each, and everyone who was drawn, with repeats."""
        clients = self._seen[np.concatenate([self.aggregator.sample() for _ in range(self._samples)])]
        rows = read(np.unique(clients).tolist() or [0], _ROWS_PER_CLIENT)[places]  # a sample may be empty
        cells = rows[rows.index.isin(clients)].melt(var_name="column", ignore_index=False)
        return cells.rename_axis("client").reset_index().dropna(), clients

    def _histograms(self, cells: pd.DataFrame, clients: np.ndarray) -> dict[int, pd.Series]:
        most_values = _PASSES * _ROWS_PER_CLIENT * (2 * len(self._numbers) + len(self._texts))
        chance = _THRESHOLDS_SHARE * self._delta / most_values
        return self.aggregator.histograms(cells, clients, self._samples, chance)


class _PrivateRounds(Rounds):
    """What privacy changes in the rounds of both tuners."""

    _aggregator: PrivateAggregator

    def _sample(self, size: int, round_index: int) -> np.ndarray:
        return self._roster.seen[self._aggregator.sample()]

    def _absence_rng(self, round_index: int) -> np.random.Generator:
        return np.random.default_rng()  # one client's presence must not shift the others' draws

    def _update_policy(self, clients: np.ndarray, arms: np.ndarray, reports: Reports) -> Metrics:
        """Tell the policy nothing, because it is saved and must hold no exact loss."""
        return super()._update_policy(clients[:0], arms[:0], Reports(*(each[:0] for each in reports)))

    def _combine(self, reports: Reports) -> tuple[np.ndarray, int]:
        shares = self._aggregator.shares(np.where(reports.diverged, np.nan, reports.norm))
        update = np.zeros(len(self._initial)) + self._pool.weighted_sum(shares)
        update[self._trainable :] = 0  # buffers never leave a client
        return update, int(np.count_nonzero(shares))

    def _find_clip(self, sample: Assignments) -> int:
        """Set the first clipping norm to a new sample's median, and count the updates that this takes."""
        norms = self._probe(self._initial, sample).norm
        median = self._aggregator.median(np.log10(norms.clip(1e-30)), _LOG_NORMS)
        self._aggregator.clip = 0.1 if median is None else 10**median
        return len(sample)

    def _release(self, outcome: Outcome, votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a round's update and mean votes, with their noise."""
        assert outcome.update is not None
        outcome.metrics["clip"] = self._aggregator.clip
        trained, buffers = np.split(outcome.update, [self._trainable])
        trained, votes = self._aggregator.round(trained, outcome.reports.norm, votes)
        return np.concatenate([trained, buffers]), votes


class PrivateFedExRounds(_PrivateRounds, FedExRounds):
    """DP-FedAvg with adaptive clipping, at the rates that the experiment sets."""

    def run(self, round_index: int) -> Metrics:
        probes = 0 if round_index else self._find_clip(self._cohort(0))
        metrics = super().run(round_index)
        return metrics | {"updates": metrics["updates"] + probes}

    def _server_update(self, outcome: Outcome) -> np.ndarray:
        return self._release(outcome, np.zeros((len(outcome.clients), VOTES)))[0]


class PrivateAutoRounds(_PrivateRounds, AutoRounds):
    """The same with `tuner: auto`, which then steers by noisy histograms and votes."""

    def _decide(self, outcome: Outcome, averaged: np.ndarray) -> Decision:
        """Decide a round by the clients' noisy votes. One without validation rows abstains."""
        with np.errstate(all="ignore"):
            live = np.where(np.isfinite(averaged), np.nan_to_num(outcome.reports.before, nan=np.inf), np.nan)
            excess = (live - averaged) / np.abs(averaged)
        update, (better, diverged) = self._release(outcome, np.column_stack([-excess, np.sign(excess - 2)]))
        error = self._aggregator.vote_error
        vote = int(np.sign(better)) if abs(better) > error else 0
        # Bounded votes favour a model that is confident, even if it is very wrong for a few clients.
        if self._auto.lr >= _MAX_GROWTH * self._summary["initial_lr"]:
            vote = min(vote, 0)
        decision = Decision(vote, "roll_back" if diverged > 2 * error else "average")
        decision = decision if self._auto.rounds else Decision(0, "step")
        self._auto.apply(decision, update)
        return decision

    def _last_visit(self) -> Decision:
        """Let the last live model enter the average unmeasured, since measuring it would cost budget."""
        self._auto.apply(decision := Decision(0, "average"), None)
        return decision

    def _range_test(self) -> tuple[RangeTest, int]:
        """Let each client of a sample find its own best rate, and start from their noisy median."""
        optimizer = self._auto.optimizer
        grid = math.log10(usual_rate(optimizer)) + (_SGD_RATES if optimizer == "sgd" else _RATES)
        clients = self._sample(self._cohort_size, 0)
        sample = self._assign(clients[self._roster.validation_rows[clients] > 0])
        probes = [self._probe(self._initial, sample.using(optimizer, lr)) for lr in (10**grid).tolist()]
        gains = np.nan_to_num([each.before - each.after for each in probes], nan=-np.inf)
        # The lowest rate with most of a client's best gain, since a higher one may only have wiped the model.
        best = gains.max(axis=0)
        median = self._aggregator.median(
            np.where(best > 0, grid[(gains >= 0.8 * best).argmax(axis=0)], np.nan), grid
        )
        lr = usual_rate(optimizer) if median is None else _RATE_FACTOR * 10**median
        test = RangeTest(optimizer, lr, initial_loss=0, density=0, probes=[])
        self._auto.start_with(self._initial, test, buffers=self._buffers)
        another = self._assign(self._sample(self._cohort_size, 0)).using(optimizer, lr)
        return test, len(grid) * len(sample) + self._find_clip(another)
