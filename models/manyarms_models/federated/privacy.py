"""Client-level privacy: DP-FedAvg (McMahan et al. 2018) with adaptive clipping (Andrew et al. 2021).

Two federations are neighbours if one has a client, with all its rows, where the other has none. Everything
that the server learns is a sum over a Poisson sample of clients, to which each adds a bounded vector, plus
Gaussian noise. The sample and the noise come from the operating system's entropy, never from a seed.
"""

import functools
import math
import warnings

import numpy as np
import pandas as pd
from scipy.special import ndtri

from manyarms_models.extras import optional
from manyarms_models.state import Stateful

VOTES = 2
"""How many numbers from -1 to 1 a client may send each round, besides its update and its clipping vote."""

_VOTES_SHARE = 0.1  # the votes' share of a round's precision, 1 / σ²
_CLIP_STEP = 0.3
_CLIP_QUANTILE = 0.8  # once most clients are fitted, the median would clip the most informative updates
_HISTOGRAM_WIDTH = 3
_GRID_RATIO = 4.0  # on a finer grid, fewer bins would stand out from the noise


@functools.cache
def noise_multiplier(epsilon: float, delta: float, sampling_rate: float, steps: int) -> tuple[float, float]:
    """Find the least noise for `steps` sampled Gaussian mechanisms, with Opacus's RDP accountant.

    Returns:
        The noise's deviation over the sensitivity, and the epsilon that is then spent.

    Raises:
        ValueError: If no noise is enough, or Opacus is not installed.
    """
    accountants = optional("opacus", "privacy").accountants
    orders = [*accountants.RDPAccountant.DEFAULT_ALPHAS, 80, 128, 256, 512, 1024]
    with warnings.catch_warnings(action="ignore"):  # Opacus warns if the best order is the first or the last
        noise = accountants.utils.get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sampling_rate,
            steps=steps,
            epsilon_tolerance=epsilon / 200,
            alphas=orders,
        )
        accountant = accountants.RDPAccountant()
        accountant.history = [(noise, sampling_rate, steps)]
        return noise, float(accountant.get_epsilon(delta, orders))


class PrivateAggregator(Stateful):
    """Releases differentially private sums. Each `sample` is one accountant step, good for one release.

    Args:
        noise: The multiplier of one step, as `noise_multiplier` gives it.
        clients: The number of clients, which is public.
        sampling_rate: Each client's chance of being in a sample.

    Attributes:
        clip: The clipping norm. It tracks the 80th percentile of the clients' update norms.
        update_noise: The noise multiplier for the updates, which share each step's privacy budget with the
            votes.
    """

    stored = ("clip",)

    def __init__(self, noise: float, clients: int, sampling_rate: float) -> None:
        self.clip = 1.0
        self.update_noise = noise / math.sqrt(1 - _VOTES_SHARE)
        self._noise = noise
        self._vote_noise = noise * math.sqrt((VOTES + 1) / _VOTES_SHARE)
        self._clients = clients
        self._sampling_rate = sampling_rate
        self._expected = clients * sampling_rate  # the true size of a sample is private
        self._rng = np.random.default_rng()

    @property
    def vote_error(self) -> float:
        """The standard deviation of the noise on a mean vote."""
        return self._vote_noise / self._expected

    def sample(self) -> np.ndarray:
        """Draw a cohort in which each client is present independently."""
        return np.flatnonzero(self._rng.random(self._clients) < self._sampling_rate)

    def shares(self, norms: np.ndarray) -> np.ndarray:
        """Return each update's coefficient in the clipped mean. An update that is not finite gets 0."""
        return np.where(np.isfinite(norms), self.clip / np.fmax(norms, self.clip), 0) / self._expected

    def round(self, mean: np.ndarray, norms: np.ndarray, votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add noise to a round's update and votes, and move the clipping norm.

        Args:
            mean: The sum of the clients' updates, each times its entry of `shares`.
            norms: The updates' lengths before clipping.
            votes: `VOTES` numbers from -1 to 1 for each client.

        Returns:
            The noisy mean update, and the noisy mean of each vote.
        """
        noisy = mean + self._rng.normal(0, self.update_noise * self.clip / self._expected, mean.shape)
        bounded = np.column_stack([np.where(norms <= self.clip, -1, 1), np.nan_to_num(votes).clip(-1, 1)])
        means = bounded.sum(axis=0) / self._expected + self._rng.normal(0, self.vote_error, VOTES + 1)
        self.clip *= math.exp(_CLIP_STEP * np.clip(means[0] + 2 * _CLIP_QUANTILE - 1, -1, 1))
        return noisy, means[1:]

    def median(self, values: np.ndarray, grid: np.ndarray) -> float | None:
        """Find the point of a grid near the clients' median, from a noisy histogram.

        Args:
            values: One for each client of a sample. A client whose value is NaN abstains.
            grid: The possible answers, in ascending order.

        Returns:
            The point, or `None` if the noise hides the answer.
        """
        bins = np.abs(values[~np.isnan(values), None] - grid).argmin(axis=1)
        counts = np.bincount(bins, minlength=len(grid)) + self._rng.normal(0, self._noise, len(grid))
        # Many bins are empty, so keep only the neighbourhoods that stand out from the noise.
        nearby = np.convolve(counts, np.ones(_HISTOGRAM_WIDTH), "same")
        counts = np.where(nearby > 4 * math.sqrt(_HISTOGRAM_WIDTH) * self._noise, counts.clip(0), 0)
        return float(grid[counts.cumsum().searchsorted(counts.sum() / 2)]) if counts.any() else None

    def histograms(
        self, cells: pd.DataFrame, clients: np.ndarray, samples: int, chance: float
    ) -> dict[int, pd.Series]:
        """Count values that are not known in advance, and keep those that many clients have.

        This is the weighted Gaussian mechanism of Gopi et al. 2020: each client's weights are scaled to a
        length of 1, and a value is kept only if its noisy total passes a threshold.

        Args:
            cells: The clients' entries, each with a `client`, a `column`, a `value` and a `weight`.
            clients: The clients of all the samples, concatenated.
            samples: The number of samples.
            chance: The largest probability that a value held by only one client passes. It counts towards
                delta.

        Returns:
            For each column in which some value passed, the noisy totals of the values that passed.
        """
        weights = cells.groupby(["client", "column", "value"])["weight"].sum()
        lengths = np.sqrt(np.square(weights).groupby("client").sum())
        scaled = weights.mul(
            pd.Series(clients).value_counts().reindex(lengths.index) / lengths, level="client"
        )
        totals = scaled.groupby(["column", "value"]).sum()
        deviation = self._noise * math.sqrt(samples)
        totals += self._rng.normal(0, deviation, len(totals))
        passed = totals[totals > samples - deviation * ndtri(chance)]
        return {column: own.droplevel("column") for column, own in passed.groupby("column")}


def on_log_grid(cells: pd.DataFrame) -> pd.DataFrame:
    """Split each `value` between the two nearest powers of 4, with a `weight` that keeps the mean."""
    sizes = cells["value"].abs()
    below = _GRID_RATIO ** np.floor(np.log(sizes.where(sizes > 0, 1)) / math.log(_GRID_RATIO))
    share = ((sizes / below - 1) / (_GRID_RATIO - 1)).clip(0, 1)
    below *= np.sign(cells["value"])
    return pd.concat(
        [cells.assign(value=below, weight=1 - share), cells.assign(value=_GRID_RATIO * below, weight=share)]
    )
