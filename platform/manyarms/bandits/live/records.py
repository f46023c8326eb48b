"""The rows of a store, and the tables that hold them."""

import json
import math
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from manyarms.bandits.live.clocks import Clocks
from manyarms_models.bandits.arms import Arm
from manyarms_models.bandits.base import Context
from manyarms_models.settings import Probability, checked

WAITING, DEFERRED, REWARDED, DEFAULTED = range(4)
"""The states of a decision."""

ITEM_ID = np.dtype("<u4")
SECONDS_A_DAY = 86_400
COPY_ID_GAP = 2**40
"""A copy of a store skips at least this many ids, which its original may go on to use."""

CATALOGUE = "CREATE TABLE bandits (name TEXT PRIMARY KEY, prefix TEXT NOT NULL /* of its tables' names */)"
TABLES = {
    "head": "state TEXT NOT NULL /* one row of JSON: the settings, the counts and the clocks */",
    "policies": """
        id INTEGER PRIMARY KEY,  -- a row for each change of the bandit or its arms
        time REAL NOT NULL,  -- Unix time, as everywhere
        arms TEXT NOT NULL,  -- a JSON list
        change TEXT  -- ["add_arm" or "remove_arm", the arm] as JSON, in place of arms
    """,
    "items": """
        id INTEGER PRIMARY KEY,  -- a row for each version of an item
        digest BLOB NOT NULL UNIQUE,
        fields TEXT NOT NULL,  -- JSON
        used REAL NOT NULL  -- the store's clock when it was last on offer, to within an hour
    """,
    "decisions": """
        id INTEGER PRIMARY KEY,  -- the slots of a ranking have consecutive ids
        time REAL NOT NULL,
        policy INTEGER NOT NULL,
        arm ARM NOT NULL,  -- the arm, or the id of the item
        propensity REAL NOT NULL,
        allowed BLOB,  -- a bit for each arm or candidate, highest first. NULL allows all
        context CONTEXT NOT NULL,  -- JSON, or little-endian float64s. Only slot 0 has it
        slot INTEGER NOT NULL,
        baseline INTEGER NOT NULL,  -- whether it followed the caller's order
        active INTEGER NOT NULL,  -- 0 if it was deferred
        event TEXT,  -- the caller's id. Only slot 0 has it, and the next two
        candidates BLOB,  -- uint32 ids in items, best first
        probabilities BLOB,  -- zlib of a float64 for each candidate, or for each of up to 20 arms
        item INTEGER,  -- the id in items of the one that was shown
        slot_name TEXT,
        slot_features TEXT,  -- JSON
        position_propensity REAL,  -- of this item in this slot, whatever filled the others
        slots INTEGER NOT NULL,  -- how many the event has
        clock REAL NOT NULL,  -- the store's clock, which never runs backwards
        unit INTEGER  -- a keyed hash of the user
    """,
    "outcomes": """
        sequence INTEGER PRIMARY KEY,  -- a row for each thing that happened to a decision, never changed
        decision INTEGER NOT NULL,
        time REAL NOT NULL,
        state INTEGER NOT NULL,  -- 0 waiting, 1 deferred, 2 rewarded, 3 defaulted
        value REAL,  -- the reward so far
        cost REAL,
        old_state INTEGER NOT NULL,  -- the same three before this row
        old_value REAL,
        old_cost REAL,
        key TEXT,  -- the caller's id for a reward
        delay REAL,  -- the seconds from the decision to a reward that counted
        ignored REAL  -- a reward that did not count
    """,
    "tally": "state TEXT NOT NULL /* one row of JSON: the sums behind the intervals */",
    "units": """
        unit INTEGER PRIMARY KEY,  -- a row for each user, for the intervals
        totals TEXT NOT NULL,  -- JSON
        latest INTEGER NOT NULL  -- no decision of the user has a later id
    """,
    "snapshots": """
        name TEXT NOT NULL,  -- current, or base: the bandit before it learnt what is in the log
        part INTEGER NOT NULL,
        progress TEXT NOT NULL,  -- JSON: how far in the log it has learnt
        content BLOB NOT NULL,  -- a part of a state file
        PRIMARY KEY (name, part)
    """,
}
INDEXES_AND_VIEWS = (  # `@` stands for the prefix
    "CREATE UNIQUE INDEX @events ON @decisions (event) WHERE event IS NOT NULL",
    "CREATE INDEX @histories ON @outcomes (decision, sequence)",
    """CREATE VIEW @rewards AS  -- a row for each decision that has its reward or has taken the default
        SELECT sequence, decision, time, value, state - 2 AS defaulted, cost FROM @outcomes AS own
        WHERE state >= 2 AND sequence = (SELECT max(sequence) FROM @outcomes WHERE decision = own.decision)
    """,
)


@dataclass(slots=True)
class DecisionRow:
    """A row of `decisions`: one decision, or one slot of a ranking."""

    id: int
    time: float
    policy: int
    arm: Arm
    propensity: float
    allowed: bytes | None
    context: bytes | str
    slot: int = 0
    baseline: int = 0
    active: int = 1
    event: str | None = None
    candidates: bytes | None = None
    probabilities: bytes | None = None
    item: int | None = None
    slot_name: str | None = None
    slot_features: str | None = None
    position_propensity: float | None = None
    slots: int = 1
    clock: float = 0.0
    unit: int | None = None


class Standing(NamedTuple):
    """A decision's current state, with its reward and cost so far."""

    state: int
    value: float | None = None
    cost: float | None = None


class Outcome(NamedTuple):
    """A row of `outcomes`."""

    sequence: int
    decision: int
    time: float
    state: int
    value: float | None
    cost: float | None
    old_state: int
    old_value: float | None
    old_cost: float | None
    key: str | None = None
    delay: float | None = None
    ignored: float | None = None


_Unbounded = Annotated[float, Field(allow_inf_nan=True, ge=-math.inf)]


class Options(NamedTuple):
    """The settings that a store remembers. `LiveBandit` says what each means."""

    window: Annotated[_Unbounded, Field(ge=0.001)] = 3600.0
    default_reward: float = 0.0
    combine: Literal["first", "sum"] = "first"
    reward_range: Annotated[list[_Unbounded], Field(min_length=2, max_length=2)] = [-math.inf, math.inf]  # noqa: RUF012
    baseline_share: Probability = 0.0
    keep_days: Annotated[_Unbounded, Field(gt=0)] = math.inf

    def updated(self, given: dict[str, Any], limit: float) -> Self:
        """Validate the given values that are not `None`, and return a copy of the options with them applied.

        Args:
            given: Values by name.
            limit: The largest reward that the bandit can learn.
        """
        rules = Options.__annotations__
        changes = {
            name: checked(name, value, rules[name]) for name, value in given.items() if value is not None
        }
        options = self._replace(**changes)
        if options.combine == "sum" and options.window == math.inf:
            raise ValueError("combine='sum' adds up rewards until the window ends, so give a finite window.")
        if options.reward_range[0] >= options.reward_range[1]:
            raise ValueError(f"reward_range is {options.reward_range}; give (lowest, highest).")
        if abs(options.default_reward) > limit:
            raise ValueError(
                f"default_reward is {options.default_reward:g}; the bandit's limit is ±{limit:g}."
            )
        return options

    @property
    def wait(self) -> float:
        """The seconds that a decision waits for its reward: `window`, capped by `keep_days` if finite."""
        return self.window if self.window == math.inf else min(self.window, self.keep_days * SECONDS_A_DAY)


@dataclass
class Head:
    """A bandit's settings, counters and clocks, stored in one row.

    Every writer locks this row first, so that ids rise in the order of the commits.

    Attributes:
        identity: Tells this store from others.
        salt: The key of the random draws, and of the hashes of users.
        sequence: The latest row of `outcomes`.
        policy: The latest row of `policies`.
        epoch: Rises when what was learnt so far no longer holds, as after a switch or an erasure.
        published: Rises with each new `current` snapshot.
        deletions: Rises when decisions are deleted.
        settled: The window of every decision up to this id has ended.
        counts: How many decisions are in each state.
        late: Rewards that came after their window.
        extra: Rewards that came after another one, which stands.
        unit_field: The field of the context that last named a user, or `unit`.
        id_gap: The next opening skips this many ids, which may have been given out and then lost.
    """

    identity: str
    salt: str
    options: Options
    clocks: Clocks
    next_id: int = 1
    next_item: int = 1
    sequence: int = 0
    policy: int = 0
    epoch: int = 0
    published: int = 0
    deletions: int = 0
    settled: int = 0
    counts: list[int] = field(default_factory=lambda: [0, 0, 0, 0])
    late: int = 0
    extra: int = 0
    unit_field: str | None = None
    id_gap: int = 0


_COMPACT = json.JSONEncoder(separators=(",", ":"), check_circular=False)


def pack_context(context: Context) -> bytes | str:
    return _COMPACT.encode(context) if isinstance(context, dict) else context.astype("<f8").tobytes()


def unpack_context(stored: bytes | str) -> Context:
    context = np.frombuffer(stored, "<f8") if isinstance(stored, bytes) else json.loads(stored)
    return context if isinstance(context, dict) else np.array(context, np.float64)


def unpack_mask(allowed: bytes | None, count: int) -> np.ndarray:
    """Return a decision's `allowed` as a boolean for each arm or candidate."""
    if allowed is None:
        return np.ones(count, bool)
    return np.unpackbits(np.frombuffer(allowed, np.uint8), count=count).astype(bool)
