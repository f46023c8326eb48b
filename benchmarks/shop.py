"""Problems for a ranker: a shop whose catalogue changes, and a table whose classes are the items."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Fields = dict[str, Any]


@dataclass(frozen=True)
class Visit:
    """A decision to make, and each item's expected reward in the best slot."""

    context: Fields
    items: list[Fields]
    means: np.ndarray


class Ranker(Protocol):
    def choose(self, visit: Visit, slots: int) -> list[tuple[int, float]]:
        """The index and the propensity of an item for each slot."""

    def learn(self, visit: Visit, index: int, propensity: float, reward: float, slot: int) -> None: ...


def shop(seed: int, visits: int, *, items: int = 50, redraw_at: int | None = None) -> Iterator[Visit]:
    """Clicks of about 4% at random, with prices, ages and times in raw units.

    The oldest item is replaced every 100 visits. At `redraw_at`, every segment's taste changes.
    """
    rng = np.random.default_rng(seed)
    taste = rng.normal(0, 0.6, (8, 10))
    by_device = rng.normal(0, 0.3, (3, 10))
    by_brand = rng.normal(0, 0.3, 30)
    by_tag = rng.normal(0, 0.15, 60)
    users = [(rng.integers(8), rng.normal(), rng.integers(20)) for _ in range(5000)]

    def new_item(number: int) -> tuple[Fields, int, float, float]:
        category = rng.integers(10)
        brand = rng.integers(30)
        price = rng.normal()
        tags = rng.choice(60, 3, replace=False)
        fields = {
            "id": f"item{number}",
            "category": f"c{category}",
            "brand": f"b{brand}",
            "price": round(120 + 30 * price, 2),
            "tags": [f"t{tag}" for tag in tags],
        }
        return fields, int(category), price, by_brand[brand] + by_tag[tags].sum() + rng.normal(0, 0.4)

    catalogue = deque(map(new_item, range(items)), maxlen=items)
    for visit in range(visits):
        if visit % 100 == 0:
            catalogue.append(new_item(items + visit))
            offered = [fields for fields, *_ in catalogue]
            categories, prices, appeal = map(np.array, zip(*(rest for _, *rest in catalogue), strict=True))
        if visit == redraw_at:
            taste = rng.normal(0, 0.6, taste.shape)
        user = rng.integers(len(users))
        segment, age, country = users[user]
        device = rng.integers(3)
        context = {
            "user": {
                "id": f"u{user}",
                "segment": f"s{segment}",
                "age": 40 + 12 * age,
                "country": f"n{country}",
            },
            "device": f"d{device}",
            "hour": int(rng.integers(24)),
            "time": 1.8e9 + 30 * visit,
        }
        odds = (
            -3.4 + 0.25 * age * prices + taste[segment, categories] + by_device[device, categories] + appeal
        )
        yield Visit(context, offered, 1 / (1 + np.exp(-odds)))


def table(rows: list[Fields], labels: list[Any], seed: int) -> Iterator[Visit]:
    """One shuffled pass, where the right class earns 1."""
    classes = sorted(set(labels))
    items = [{"id": f"class{name}"} for name in classes]
    for row in np.random.default_rng(seed).permutation(len(rows)):
        yield Visit(rows[row], items, np.array([name == labels[row] for name in classes], float))


def play(
    ranker: Ranker,
    visits: Iterator[Visit],
    seed: int,
    *,
    delay: int = 200,
    unit: float = 1.0,
    attention: tuple[float, ...] = (1.0,),
) -> np.ndarray:
    """Each visit's expected clicks. A slot gets its share of `attention`, and a click is worth `unit`."""
    rng = np.random.default_rng([seed, 1])
    late: deque[list[tuple[Visit, int, float, float, int]]] = deque()
    earned = []
    for visit in visits:
        chosen = ranker.choose(visit, len(attention))
        chances = [share * visit.means[index] for share, (index, _) in zip(attention, chosen, strict=True)]
        earned.append(sum(chances))
        late.append(
            [
                (visit, *chosen[slot], unit * (rng.random() < chance), slot)
                for slot, chance in enumerate(chances)
            ]
        )
        if len(late) > delay:
            for outcome in late.popleft():
                ranker.learn(*outcome)
    return np.array(earned)


class Ours:
    """An `ItemBandit` as a `Ranker`."""

    def __init__(self, bandit: Any) -> None:
        self.bandit = bandit

    def choose(self, visit: Visit, slots: int) -> list[tuple[int, float]]:
        ranking = self.bandit.rank(visit.context, visit.items, slots=slots)
        ids = [item["id"] for item in visit.items]
        return list(zip(map(ids.index, ranking.items), ranking.propensities, strict=True))

    def learn(self, visit: Visit, index: int, propensity: float, reward: float, slot: int) -> None:
        self.bandit.learn(visit.context, visit.items[index], reward, slot)
