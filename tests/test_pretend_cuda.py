"""The pretend GPU must refuse what CUDA refuses, or the tests that run on it show nothing."""

import copy
import pickle

import numpy as np
import pytest
import torch

from manyarms_models.devices import resolve_device
from tests.pretend_cuda import pretend_gpu
from tests.support import lacks_cuda

FAULTS = {
    "sum with the host's": lambda x: x + torch.ones(3),
    "a module left behind": lambda x: torch.nn.Linear(3, 1)(x),
    "the host's indexed by the card's": lambda x: torch.ones(3)[x.long()],
    "a scalar of the host written to": lambda x: torch.tensor(1.0).add_(x.sum()),
    "numpy": lambda x: x[1:].numpy(),
    "asarray": lambda x: np.asarray(x),
    "the host's generator": lambda x: x.normal_(generator=torch.Generator()),
    "the card's generator": lambda x: torch.rand(2, generator=torch.Generator("cuda")),
    "a second card": lambda x: x.to("cuda:1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses_what_cuda_refuses(fault):
    with pretend_gpu():
        x = torch.ones(3, device="cuda")
        with pytest.raises((RuntimeError, TypeError), match="device"):
            FAULTS[fault](x)


def test_results_copies_and_gradients_are_where_cuda_leaves_them():
    with pretend_gpu():
        host = torch.ones(3, requires_grad=True)
        x = host.cuda()
        layer = copy.deepcopy(torch.nn.Linear(3, 1).to("cuda"))
        layer(x * torch.tensor(2.0)).sum().backward()
        drawn = torch.rand(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        there = [x[[0, 1]], x.new_tensor([1]), layer.weight.grad, drawn, pickle.loads(pickle.dumps(drawn))]
        assert all(tensor.is_cuda for tensor in [*there, torch.vmap(lambda row: row.to(row.device) * 2)(x)])
        assert all(tensor.is_cpu for tensor in [host.grad, x.cpu(), torch.zeros_like(x, device="cpu")])


def test_it_counts_transfers():
    with pretend_gpu() as counts:
        x = torch.as_tensor(np.eye(3), device="cuda")
        y = x @ x
        assert counts == {"uploads": 1, "kernels": 1, "waits": 0}
        for wait in (y.cpu, y.tolist, y.sum().item, lambda: y[y > 0], lambda: torch.linalg.cholesky(y)):
            counts.clear()
            wait()
            assert (counts["waits"], counts["uploads"]) == (1, 0)


@lacks_cuda
def test_it_leaves_torch_as_it_was():
    with pretend_gpu():
        assert resolve_device("auto").type == resolve_device("cuda:0").type == "cuda"
    assert resolve_device("auto").type == torch.ones(1).device.type == "cpu"


def test_a_card_that_torch_lists_but_cannot_use_is_refused_or_passed_over(caplog):
    with pretend_gpu(usable=False):
        assert torch.cuda.is_available()
        with pytest.raises(ValueError, match="cannot compute on that GPU: CUDA error: no kernel image"):
            resolve_device("cuda")
        assert resolve_device("auto").type == "cpu"
    assert "no kernel image" in caplog.text
