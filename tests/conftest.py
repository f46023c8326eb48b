import itertools
import shutil
import tempfile
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, settings

import manyarms
from manyarms.distributed.connection import connected
from tests.pretend_cuda import pretend_gpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _apart_from_any_other_ray():
    """A bare `ray.init()` joins `RAY_ADDRESS`, or the last head that left its address in Ray's folder.

    So the tests have a folder of their own. It is not under `tmp_path`, which is too long for Ray's sockets.
    """
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_a_gpu_if_marked(request):
    pretends = request.node.get_closest_marker("cuda") and not torch.cuda.is_available()
    with pretend_gpu() if pretends else nullcontext():
        yield


@pytest.fixture(scope="module")
def ray_cluster():
    """One local Ray for a module's tests, standing in for the caller's `ray.init`."""
    with connected("local", cpus=2):
        yield


@pytest.fixture
def run(tmp_path):
    """`manyarms.run` into a new folder, with dotted overrides."""
    folders = (tmp_path / f"run-{index}" for index in itertools.count())

    def run(experiment, overrides=None):
        return manyarms.run(experiment, overrides=overrides, out=next(folders), progress=False)

    return run


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("needs Chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def browser(chromium):
    """A Playwright page. An uncaught error, or a breach of its security policy, fails the test."""
    errors = []
    with chromium.new_context(timezone_id="Asia/Tokyo") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors
