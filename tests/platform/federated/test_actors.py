from pathlib import Path

import pytest
import ray

from manyarms import InputError, RunError
from tests.support import FEDEX, lacks_cuda, rows_of

pytestmark = pytest.mark.usefixtures("ray_cluster")

FAILING = """
from torch import nn

class Failing(nn.Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)

    def forward(self, x):
        if self.training:
            raise KeyError("my own bug")
        return super().forward(x)
"""


def test_actors_do_what_one_process_does_and_leave_the_callers_ray_running(run):
    here = run(FEDEX)
    remote = run(FEDEX, {"workers": 2})
    for mine, theirs in zip(rows_of(here), rows_of(remote), strict=True):
        assert theirs["probabilities"]["lr"] == pytest.approx(mine["probabilities"]["lr"], rel=1e-3)
        assert theirs["test_loss"] == pytest.approx(mine["test_loss"], rel=1e-5)
    assert ray.is_initialized()


def test_an_error_in_the_users_model_shows_its_traceback_once(run):
    Path("failing.py").write_text(FAILING)
    with pytest.raises(RunError) as error:
        run(FEDEX, {"workers": 1, "model": {"factory": "failing:Failing"}, "space": {"lr": [1]}})
    assert str(error.value).count('failing.py", line 10') == 1
    assert str(error.value).endswith("KeyError: 'my own bug'")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"workers": 10_000}, "do not fit"),
        pytest.param({"workers": 1, "device": "cuda"}, "Ray has no GPU", marks=lacks_cuda),
    ],
)
def test_a_request_that_can_never_be_met_fails_at_once(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run(FEDEX, overrides)
    assert not Path("run-0").exists()
