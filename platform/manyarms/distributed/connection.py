"""Connecting to a Ray cluster, or starting a local Ray that is confined to this machine."""

import json
import logging
import math
import os
import signal
import socket
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import manyarms_models
from manyarms.core.streams import redirect_fd
from manyarms.distributed import ray_internals
from manyarms.distributed.watchdog import session_ending_with_us
from manyarms.errors import InputError

logger = logging.getLogger(__name__)

# Ray asks cloud metadata services where it runs, even with usage statistics off. A proxy on a closed
# loopback port keeps those requests on this machine.
_DEAD_END = "http://127.0.0.1:9"
_PROXY = {
    name: value
    for lower, value in (
        ("http_proxy", _DEAD_END),
        ("https_proxy", _DEAD_END),
        ("no_proxy", "127.0.0.1,localhost"),
    )
    for name in (lower, lower.upper())
}
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@contextmanager
def connected(address: str | None, cpus: float) -> Iterator[None]:
    """Connect to Ray for the block, and afterwards shut down whatever was started or connected here.

    An existing connection is reused. Otherwise this joins the cluster at `address` or `RAY_ADDRESS`, or
    starts a local Ray with at least `cpus` CPUs.
    """
    import ray

    if ray.is_initialized():
        if address is not None:
            raise InputError(
                f"Ray is already connected, so the address {address} cannot be used. Leave it out."
            )
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with quiet_ray(), ExitStack() as afterwards:
        try:
            if address == "local":
                with ray_internals.named_session() as session:
                    afterwards.enter_context(session_ending_with_us(session))
                    _start(cpus)
            else:
                _join(address)
            logger.info("Connected to Ray at %s, which has %s.", address, ray.cluster_resources())
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _start(cpus: float) -> None:
    with Path(os.devnull).open("w") as nowhere, redirect_fd(2, nowhere.fileno()):
        ray_internals.create_auth_token()

    own_proxy = {name: os.environ.get(name, os.environ.get(name.swapcase(), "")) for name in _PROXY}
    with environment(_PROXY | _LOOPBACK_ONLY), ray_internals.single_node_mode():
        _init(
            address="local",
            num_cpus=max(math.ceil(cpus), ray_internals.detected_cpus()),
            include_dashboard=False,
            runtime_env={"env_vars": own_proxy},
        )


def _join(address: str) -> None:
    advice = "Give the head's HOST:PORT as `ray start --head` printed it, or auto on one of its nodes."
    if address != "auto":
        host, _, port = address.rpartition(":")
        if "://" in address or not port.isdigit() or int(port) > 65535:
            raise InputError(f"{address} is not a Ray address. {advice}")
        try:  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise InputError(f"No Ray answers at {address}: {error.strerror or error}. {advice}") from None
    from ray.exceptions import AuthenticationError

    try:
        _init(address=address, runtime_env=_own_packages())
    except AuthenticationError:
        raise InputError(
            f"The Ray at {address} wants its token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
        ) from None
    except (ConnectionError, ValueError) as error:
        raise InputError(f"No Ray answers at {address}: {error} {advice}") from None


def _own_packages() -> dict[str, Any]:
    """Return a runtime environment in which workers run the driver's copy of manyarms."""
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if (submitted.get("runtime_env") or {}).get("py_modules"):  # Ray refuses two lists
        return {}
    packages = (Path(__file__).parents[1], Path(manyarms_models.__file__).parent)
    return {"py_modules": [str(package) for package in packages], "excludes": ["__pycache__"]}


def _init(**options: Any) -> None:
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(log_to_driver=False, configure_logging=False, **options)
        # Ray has just dropped its handlers, and a logger with none at all prints to standard error.
        logging.getLogger("ray").addHandler(logging.NullHandler())
    finally:
        if on_terminate is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray replaced the handler


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def quiet_ray() -> Iterator[None]:
    """Hold back Ray's log lines and warnings. Its errors reach the user as exceptions."""
    handlers = [
        handler for name in ("ray", "ray.rllib", "ray.tune") for handler in logging.getLogger(name).handlers
    ]

    def fatal_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.CRITICAL

    for handler in handlers:
        handler.addFilter(fatal_only)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"ray\b")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(fatal_only)
