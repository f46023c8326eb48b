"""Default bandits on real signals: mushrooms, raw text, embeddings, a budget, revenue and titles.

A part that needs a file runs only if it is given. With `--release`, release 0.1 plays the parts that it can.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.output import print_table
from benchmarks.release import release_environment
from benchmarks.shop import Ours, Visit, play, shop
from manyarms import AutoBandit, DiscreteBandit, ItemBandit

VOWPAL_SETTINGS = [
    f"--cb_explore_adf --squarecb --gamma_scale {greed} {more}"
    for greed in (1000, 10_000)
    for more in ("", "--ngram 2", "-l 2 --loss0 -1 --loss1 1", "--ngram 2 -l 2 --loss0 -1 --loss1 1")
]
VISITS = 20_000


def mushroom(table: Path, seeds: int) -> None:
    """As in Riquelme et al. 2018: eating earns 5, or 5 or -35 if it is poisonous. Passing earns 0."""
    rows = pd.read_csv(table)
    edible = (rows.pop("label") == "e").to_numpy()
    contexts = pd.get_dummies(rows).to_numpy(float)
    regrets: dict[str, list[float]] = {}
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        drawn = rng.choice(len(rows), 2000, replace=False)
        eating = np.where(edible[drawn] | (rng.random(2000) < 0.5), 5.0, -35.0)
        for kind in (AutoBandit, DiscreteBandit):
            eats = kind(2, contexts.shape[1], seed=seed).simulate(contexts[drawn], np.c_[0 * eating, eating])
            regret = np.where(edible[drawn], 5 * (1 - eats), 15 * eats).sum()
            regrets.setdefault(kind.__name__, []).append(regret)
    table_rows = [[name, f"{np.mean(own):,.0f}", f"{max(own):,.0f}"] for name, own in regrets.items()]
    print_table(
        f"Mushrooms: regret after 2,000 steps, {seeds} seeds", ["bandit", "mean", "worst"], table_rows
    )


def text(table: Path, seeds: int) -> None:
    everything = pd.read_csv(table)
    rows = []
    for count in (20, everything.label.nunique()):
        intents = sorted(set(everything.label))[:count]
        chosen = everything[everything.label.isin(intents)]
        mistakes = []
        for seed in range(seeds):
            shuffled = chosen.sample(frac=1, random_state=seed)
            labels = shuffled.label.map(intents.index).to_numpy()
            contexts = [{"text": each} for each in shuffled.text]
            ours, _ = labelled_pass(AutoBandit(count, contexts[:100], seed=seed), contexts, labels)
            theirs = [vowpal_on_text(shuffled.text, labels, options, seed) for options in VOWPAL_SETTINGS]
            mistakes.append([ours, *theirs])
        ours, *theirs = np.mean(mistakes, axis=0)
        best = VOWPAL_SETTINGS[np.argmin(theirs)]
        rows.append([count, f"{ours:.1%}", f"{min(theirs):.1%}", f"{ours / min(theirs):.2f}", f"`{best}`"])
    header = ["classes", "`AutoBandit`", "Vowpal Wabbit", "ratio", "its best setting"]
    print_table(f"Mistakes on raw text, {seeds} seeds", header, rows)


def vowpal_on_text(texts: pd.Series, labels: np.ndarray, options: str, seed: int) -> float:
    from vowpalwabbit import Workspace

    words = texts.str.lower().str.replace(r"\W+", " ", regex=True)
    with tempfile.TemporaryDirectory() as folder:
        lines = (f"{label + 1} | {each}\n" for label, each in zip(labels, words, strict=True))
        Path(folder, "rows").write_text("".join(lines))
        command = f"--cbify {labels.max() + 1} {options} -b 22 --random_seed {seed} --quiet"
        Workspace(f"{command} -d {folder}/rows -p {folder}/chosen").finish()
        return float(np.mean(np.loadtxt(f"{folder}/chosen") != labels + 1))


def labelled_pass(bandit: Any, contexts: Any, labels: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the share of mistakes, and the CPU seconds of each call."""
    mistakes = 0
    clock = [time.thread_time()]
    for context, label in zip(contexts, labels, strict=True):
        arm = bandit.choose(context)
        clock.append(time.thread_time())
        bandit.learn(context, arm, float(arm == label))
        clock.append(time.thread_time())
        mistakes += arm != label
    return mistakes / len(labels), np.diff(clock)


def embeddings(file: Path | None, _seeds: int) -> None:
    if file:
        with np.load(file) as stored:
            vectors, labels = stored["vectors"].astype(float), stored["labels"]
    else:  # clusters around a common direction, with a falling spectrum, as sentence embeddings have
        rng = np.random.default_rng(0)
        labels = rng.integers(77, size=5000)
        latent = 1 + rng.normal(size=(77, 768))[labels] + rng.normal(0, 1.2, (5000, 768))
        vectors = latent / np.arange(1, 769) ** 0.5 @ np.linalg.qr(rng.normal(size=(768, 768)))[0]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    shape = int(labels.max()) + 1, vectors.shape[1]
    labelled_pass(AutoBandit(2, shape[1], seed=0), vectors[:100], labels[:100] % 2)  # loads the loops
    mistakes, calls = labelled_pass(AutoBandit(*shape, seed=0), vectors, labels)
    row = [f"{mistakes:.1%}", f"{2e3 * calls.mean():.2f}", f"{1e3 * calls.max():,.1f}"]
    title = f"{len(labels):,} embeddings of {shape[1]} numbers, {shape[0]} arms"
    print_table(title, ["mistakes", "ms a step", "slowest call, ms"], [row])


def budget(table: Path, seeds: int) -> None:
    """The large model costs 1 and the small one 0, so the budget is the large model's share."""
    everything = pd.read_csv(table)
    rows = []
    for allowed in (0.1, 0.3, 0.6):
        outcomes = []
        for seed in range(seeds):
            shuffled = everything.sample(frac=1, random_state=seed)
            contexts = shuffled[["prompt", "subject"]].to_dict("records")
            right = shuffled[["small", "large"]].to_numpy(float)
            bandit = AutoBandit(2, contexts[:1000], budget=allowed, seed=seed)
            arms = []
            for context, rewards in zip(contexts, right, strict=True):
                arms.append(bandit.choose(context))
                bandit.learn(context, arms[-1], rewards[arms[-1]], cost=arms[-1])
            windows = np.convolve(arms, np.full(2000, 1 / 2000), "valid")
            earned = right[np.arange(len(arms)), arms].mean()
            outcomes.append([earned, np.mean(arms), np.abs(windows / allowed - 1).max()])
        earned, cost, _ = np.mean(outcomes, axis=0)
        random = right.mean(axis=0) @ [1 - allowed, allowed]
        rows.append(
            [allowed, f"{earned:.2%}", f"{random:.2%}", f"{cost:.4f}", f"{np.max(outcomes, 0)[2]:.0%}"]
        )
    header = ["budget", "right", "random routing", "mean cost", "worst miss over 2,000 decisions"]
    print_table(f"Routing under a budget, {seeds} seeds", header, rows)


def priced_shop(seed: int) -> list[tuple[Visit, np.ndarray]]:
    """The shop with log-normal prices, where dearer items sell less. Each visit comes with its prices."""
    visits = []
    for number, visit in enumerate(shop(seed, VISITS)):
        if number % 100 == 0:
            prices = 30 * np.exp((np.array([item["price"] for item in visit.items]) - 120) / 30)
            items = [
                each | {"price": price} for each, price in zip(visit.items, prices.tolist(), strict=True)
            ]
        visits.append((Visit(visit.context, items, visit.means * (prices / 30) ** -0.7), prices))
    return visits


def earnings(visits: list[tuple[Visit, np.ndarray]], seed: int, by_hand: bool, spread: float) -> float:
    """Train on revenue, or else on purchases and rank by expected purchases times the price.

    A sale earns the price times a log-normal factor with this `spread` and a mean of 1.
    """
    bandit = ItemBandit(seed=seed)
    baskets = np.random.default_rng([seed, 2])
    earned = 0.0
    for (visit, prices), (explores, drawn, buys) in zip(
        visits, np.random.default_rng([seed, 1]).random((VISITS, 3)), strict=True
    ):
        if explores < bandit.epsilon:
            index = int(drawn * len(prices))
        elif by_hand:
            index = np.argmax(prices * bandit.expected_rewards(visit.context, visit.items))
        else:
            index = np.argmax(bandit.scores(visit.context, visit.items))
        bought = buys < visit.means[index]
        size = 1.0 if by_hand else prices[index] * baskets.lognormal(-(spread**2) / 2, spread)
        bandit.learn(visit.context, visit.items[index], bought * size)
        earned += visit.means[index] * prices[index]
    return earned / VISITS


def revenue(_file: None, seeds: int) -> None:
    found = []
    for seed, visits in enumerate(map(priced_shop, range(seeds))):
        values = np.array([visit.means * prices for visit, prices in visits])
        learners = [earnings(visits, seed, *how) for how in ((False, 0.0), (False, 0.4), (True, 0.0))]
        found.append([*learners, values.mean(), values.max(axis=1).mean()])
    names = [
        "`ItemBandit` on revenue",
        "where it varies around the price",
        "on purchases, times the price",
        "random",
        "an oracle",
    ]
    rows = [[name, f"{each:.2f}"] for name, each in zip(names, np.mean(found, axis=0), strict=True)]
    print_table(f"Revenue in the shop, {seeds} seeds", ["ranker", "revenue a visit"], rows)


def titled_shop(seed: int) -> list[Visit]:
    """The shop, where an item's category stands only among the four words of its title."""
    rng = np.random.default_rng([seed, 2])
    titled: dict[str, dict[str, Any]] = {}
    visits = list(shop(seed, VISITS))
    for item in (item for visit in visits[::100] for item in visit.items if item["id"] not in titled):
        words = [f"{item['category']}kind", *(f"word{each}" for each in rng.integers(300, size=3))]
        fields = {name: value for name, value in item.items() if name != "category"}
        titled[item["id"]] = fields | {"title": " ".join(rng.permutation(words))}
    return [Visit(each.context, [titled[item["id"]] for item in each.items], each.means) for each in visits]


def titles(_file: None, seeds: int) -> None:
    rankers: dict[str, Callable[[int], ItemBandit]] = {
        "`ItemBandit`": lambda seed: ItemBandit(seed=seed),
        "with the titles ignored": lambda seed: ItemBandit(ignore=["title"], seed=seed),
    }
    clicks = [
        [play(Ours(make(seed)), iter(visits), seed).mean() for make in rankers.values()]
        for seed, visits in enumerate(map(titled_shop, range(seeds)))
    ]
    rows = [[name, f"{each:.1%}"] for name, each in zip(rankers, np.mean(clicks, axis=0), strict=True)]
    print_table(f"Categories only in titles, {seeds} seeds", ["ranker", "clicks"], rows)


def main() -> None:
    parts: dict[str, Callable[[Any, int], None]] = {
        part.__name__: part for part in (mushroom, text, embeddings, budget, revenue, titles)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mushroom", type=Path, help="UCI's Mushroom, with e or p in label")
    parser.add_argument("--text", type=Path, help="a table with the columns text and label")
    parser.add_argument("--embeddings", type=Path, help="a .npz of vectors and labels; else made-up ones")
    parser.add_argument("--budget", type=Path, help="a table of prompt, subject, small and large")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    parser.add_argument("--seeds", type=int, help="by default 32 for the mushrooms, and 3 otherwise")
    parser.add_argument("--release", action="store_true")
    arguments = parser.parse_args()
    if arguments.release:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", __spec__.name, *(a for a in sys.argv[1:] if a != "--release")]
            subprocess.run(command, env=release_environment(Path(folder)), check=True)
        return
    for name in arguments.only:
        file = getattr(arguments, name, None)
        if file or name not in ("mushroom", "text", "budget"):
            parts[name](file, arguments.seeds or (32 if name == "mushroom" else 3))


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
