"""Every use of Ray's private parts, each with its reason.

`pyproject.toml` holds Ray to one minor version. `test_ray_internals.py` fails where a later one differs.
Ray is imported inside the functions, since most runs never start it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def single_node_mode() -> Iterator[None]:
    """Make `ray.init` listen on loopback. Ray reads the public variable for that only when it is imported."""
    from ray._private import ray_constants

    with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def create_auth_token() -> None:
    """Do ahead of time what `ray.init` would do, and announce from C++, where no logger can hold it back."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def detected_cpus() -> int:
    """The CPUs that `ray.init` would give this node. Unlike `os.cpu_count`, it heeds a container's quota."""
    from ray._private.utils import get_num_cpus

    return get_num_cpus()


def raylet_pid() -> int:
    """The raylet that `ray.init` started. Its agents outlive a killed driver, and no API names it."""
    from ray._private import worker

    (raylet,) = worker._global_node.all_processes["raylet"]
    return raylet.process.pid


def cluster_config() -> Any:
    """The node groups that the autoscaler may start, or `None`. No public API gives them."""
    from ray._private.state import state

    return state.get_cluster_config()


def no_checkpoint(trainable: Any) -> Any:
    """An answer to `Trainable.save` that stores nothing.

    Tune saves a trial that it pauses, and the public `save_checkpoint` needs storage that all nodes share.
    """
    from ray.train._internal.session import _TrainingResult

    return _TrainingResult(checkpoint=None, metrics=trainable._last_result)


@contextmanager
def removing_placement_groups_with(remove: Callable[[Any], None]) -> Iterator[None]:
    """Make Tune give back its placement groups through `remove`. It has no hook for that."""
    import ray.util
    from ray.air.execution.resources import placement_group as manager

    with (
        _replaced(ray.util, "remove_placement_group", remove),
        _replaced(manager, "remove_placement_group", remove),
    ):
        yield


class SingleBracket:
    """A mixin that puts all of `HyperBandScheduler`'s trials into one bracket.

    That is synchronous successive halving, which Tune does not offer.

    Attributes:
        trials: How many trials the bracket waits for.
        rungs: How many times they are compared.
    """

    trials: int
    rungs: int

    def _create_bracket(self: Any, s: int) -> Any:
        from ray.tune.schedulers.hyperband import _Bracket

        return _Bracket(self._time_attr, self.trials, 1, self._max_t_attr, self._eta, self.rungs)

    def _process_bracket(self: Any, tune_controller: Any, bracket: Any) -> str:
        if len(bracket._all_trials) < self.trials:  # Tune adds trials a few at a time
            return self.PAUSE
        try:
            return super()._process_bracket(tune_controller, bracket)  # type: ignore[misc]
        finally:
            bracket.is_being_processed = False  # left set, it would wait for ever on a trial that is lost


@contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)
