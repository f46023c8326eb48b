"""The bandits of one store, as a server uses them."""

import asyncio
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from manyarms.bandits.live.bandit import LiveBandit
from manyarms.bandits.live.calls import Call
from manyarms.bandits.live.database import Location, connect
from manyarms.bandits.live.decision_log import DEFAULT_NAME, DecisionLog
from manyarms.bandits.live.status import Status
from manyarms.bandits.serving.keys import Keys
from manyarms.bandits.serving.metrics import Metrics
from manyarms.core.paths import is_address, user_path
from manyarms.errors import Unavailable
from manyarms_models.bandits.items import ItemBandit

_MAX_GROUP = 256
_SECONDS_TO_COMMIT = 2


class ServedBandit(LiveBandit):
    """A `LiveBandit` with group commit: the calls that arrive during one flush share the next flush."""

    def start(self) -> None:
        """Compile the bandit's loops, learn what is due, and keep learning in the background."""
        with self._replica.up_to_date() as learner:
            learner.policy.warm_up()
        self._replica.start_upkeep()
        self._waiting: list[tuple[Call, asyncio.Future[Any]]] = []
        self._committing: asyncio.Task[None] | None = None
        self._stalled: Unavailable | None = None
        self._thread = ThreadPoolExecutor(1, "manyarms-commit")

    @property
    def failure(self) -> Exception | None:
        """The error that keeps the bandit from answering at the moment, or `None`."""
        return self._stalled or self._replica.failure

    @property
    def log(self) -> DecisionLog:
        """The bandit's decision log. To read it, open a separate connection with `another()`."""
        return self._replica.log

    @property
    def learnt_up_to(self) -> int:
        """The sequence number of the last outcome that the bandit has learnt from."""
        return self._replica.learnt_up_to

    async def submit(self, call: Call) -> Any:
        """Queue a call for the next commit, and return its result once it is on the disk."""
        self._usable()
        if self._stalled:
            raise self._silence()
        loop = asyncio.get_running_loop()
        self._waiting.append((call, answer := loop.create_future()))
        if self._committing is None:
            self._committing = loop.create_task(self._commit_waiting())
        if isinstance(result := await answer, Exception):
            raise result
        return result

    async def read_status(self) -> Status:
        """Return `status()`. Raise `Unavailable` if a shared database does not answer in time."""
        try:
            async with asyncio.timeout(_SECONDS_TO_COMMIT if self.log.db.shared else None):
                return await asyncio.to_thread(self.status)
        except TimeoutError:
            raise self._silence() from None

    def _silence(self) -> Unavailable:
        return Unavailable(f"{self.log.db.label} has not answered for {_SECONDS_TO_COMMIT} seconds.")

    async def _commit_waiting(self) -> None:
        try:
            while group := self._waiting[:_MAX_GROUP]:
                calls = [call for call, _ in group]
                work = asyncio.get_running_loop().run_in_executor(self._thread, self._replica.apply, calls)
                await asyncio.wait([work], timeout=_SECONDS_TO_COMMIT if self.log.db.shared else None)
                if work.done():
                    self._answer(work.result())
                else:  # refuse every call until the database answers, so that clients try another replica
                    self._stalled = self._silence()
                    self._answer([self._stalled] * len(self._waiting))
                    await work
                    self._stalled = None
        finally:
            self._committing = None

    def _answer(self, results: list[Any]) -> None:
        for (_, answer), result in zip(self._waiting, results, strict=False):
            if not answer.done():
                answer.set_result(result)
        del self._waiting[: len(results)]


class Service:
    """Every bandit of a store, open and compiled.

    Args:
        store: The store's path or address.
        options: Keyword arguments of `LiveBandit`, for `default` and `names`. Other bandits keep their own.
        names: Bandits that start as an `ItemBandit` if the store lacks them. `default` always does.

    Attributes:
        file: The store's path, if it is a file.
        draining: Whether the server is about to stop, and wants its clients to go elsewhere.
    """

    def __init__(self, store: Location, options: Mapping[str, Any], names: Iterable[str] = ()) -> None:
        self.file = None if is_address(store) else user_path(store)
        self.metrics = Metrics()
        self.draining = False
        self.bandits: dict[str, ServedBandit] = {}
        self._store = store
        self._options = options
        self._opening = asyncio.Lock()
        self.keys = Keys.from_environment(required=self.file is None)
        try:
            for name in dict.fromkeys([DEFAULT_NAME, *names]):
                self._open(name, ItemBandit())
            for name in self.names() - self.bandits.keys():
                self._open(name, None)
            if self.file is not None:
                self.keys = self.keys.with_file_beside(self.file)
        except BaseException:
            self.close()
            raise

    def names(self) -> set[str]:
        """Return the names of the bandits that the store has now."""
        with closing(connect(self._store, "read")) as db:
            return set(DecisionLog.all_in(db))

    async def bandit(self, name: str = DEFAULT_NAME) -> ServedBandit:
        """Return the named bandit, opening it first if it was added to the store after startup."""
        if name not in self.bandits:
            async with self._opening:
                if name not in self.bandits:
                    await asyncio.to_thread(self._open, name, None)
        return self.bandits[name]

    def close(self) -> None:
        with ExitStack() as stack:
            for bandit in self.bandits.values():
                stack.callback(bandit.close)

    def _open(self, name: str, initial: ItemBandit | None) -> None:
        options = {"fsync": self._options.get("fsync", True)} if initial is None else self._options
        with ExitStack() as stack:
            bandit = stack.enter_context(ServedBandit(self._store, initial, name=name, **options))
            bandit.start()
            stack.pop_all()
        self.bandits[name] = bandit
