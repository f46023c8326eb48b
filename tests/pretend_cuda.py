"""A pretend GPU, on which a CPU build of torch runs the CUDA tests.

The arithmetic is the CPU's. A tensor is "on cuda:0" when its storage carries a flag, so views share it.
What CUDA refuses is refused: mixed devices, `.numpy()`, and a generator of the other device. It says nothing
of speed, memory, rounding or missing kernels, and it holds only in the thread that entered it.
"""

import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)

aten = torch.ops.aten
_Plain = torch._C.TensorBase
_PlainGenerator = torch.Generator

_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {
    # The host needs their answer, the size of their answer, or their error code.
    aten._local_scalar_dense,
    aten.equal,
    aten.allclose,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
    aten.unique_dim,
    aten.unique_consecutive,
    aten._linalg_check_errors,
    aten._linalg_eigh,
    aten._linalg_svd,
}
_FROM_HOST_DATA = {torch.tensor, torch.as_tensor, torch.asarray, _Plain.new_tensor}

_counts = Counter()
_for_good = ExitStack()


@contextmanager
def pretend_gpu(*, usable=True):
    """Give torch one GPU, unless `CUDA_VISIBLE_DEVICES` is empty.

    Args:
        usable: If false, torch lists the card but can run nothing on it, as with a build for other cards.

    Yields:
        A `Counter`, which may be cleared: `uploads` to the card, `waits` of the host for it (every download
        is one), and `kernels` run on it.
    """
    _counts.clear()
    tensor = {
        "device": property(lambda self: CUDA if on_gpu(self) else _Plain.device.__get__(self)),
        "is_cuda": property(on_gpu),
        "is_cpu": property(lambda self: self.device == CPU),
        "to": _to,
        "cuda": lambda self, *_, **__: _to(self, CUDA),
        "cpu": lambda self, **_: _to(self, CPU),
        "pin_memory": lambda self: self,
        "numpy": _numpy,
        "tolist": lambda self: _Plain.tolist(_moved(self.detach(), to_gpu=False)),
        "__reduce_ex__": _reducing_with_device(torch.Tensor.__reduce_ex__),
    }
    cuda = {
        "is_available": lambda: _cards() > 0,
        "is_initialized": lambda: _counts["uploads"] + _counts["kernels"] > 0,
        "is_current_stream_capturing": lambda: False,
        "device_count": _cards,
        "current_device": lambda: 0,
        "synchronize": lambda device=None: _counts.update(["waits"]),
        # Draws on the card come from the CPU's generator.
        "manual_seed": lambda seed: None,
        "get_rng_state": lambda device=None: None,
        "set_rng_state": lambda state, device=None: None,
    }
    with (
        mock.patch.multiple(torch.Tensor, **tensor),
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(torch, "Generator", _Generator),
        _DeviceArguments(),
        _Kernels(usable),
    ):
        yield _counts


def install():
    """Keep a pretend GPU in a Ray worker, as its `worker_process_setup_hook`."""
    _for_good.enter_context(pretend_gpu())


def on_gpu(tensor):
    return not torch.nn.parameter.is_lazy(tensor) and hasattr(_storage(tensor), "on_pretend_gpu")


def _cards():
    return int(os.environ.get("CUDA_VISIBLE_DEVICES") != "")


def _storage(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap or grad
            tensor = torch._C._functorch.get_unwrapped(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _flag(tensor, gpu):
    if gpu:
        _storage(tensor).on_pretend_gpu = True
    else:
        vars(_storage(tensor)).pop("on_pretend_gpu", None)
    return tensor


def _names_gpu(device):
    device = torch.device(CUDA if isinstance(device, int) else device)
    if device.type == "cuda" and (device.index or 0) >= _cards():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


def _moved(tensor, *, to_gpu):
    if on_gpu(tensor) == to_gpu:
        return tensor
    _counts["uploads" if to_gpu else "waits"] += 1
    kernels = _counts["kernels"]
    copy = _flag(tensor.clone(), to_gpu)
    _counts["kernels"] = kernels
    if copy.grad_fn is not None:
        copy.grad_fn.register_hook(
            lambda grads, _: tuple(g if g is None else _moved(g, to_gpu=not to_gpu) for g in grads)
        )
    return copy


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype)
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    converted = _Plain.to(self, dtype or self.dtype, copy=copy)
    return converted if device is None else _moved(converted, to_gpu=_names_gpu(device))


def _numpy(self, *, force=False):
    if on_gpu(self) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return _Plain.numpy(_moved(self, to_gpu=False), force=force)


def _reducing_with_device(plain):
    """A pickled tensor comes back on its device, so a process without a GPU cannot read one from the card."""
    return lambda self, protocol: (_to_gpu, (self.cpu(),)) if on_gpu(self) else plain(self, protocol)


def _to_gpu(tensor):
    return tensor.to(CUDA)


class _AnyGenerator(type(_PlainGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _PlainGenerator)


class _Generator(_PlainGenerator, metaclass=_AnyGenerator):
    device = CUDA

    def __new__(cls, device=CPU):
        return super().__new__(cls) if _names_gpu(device) else _PlainGenerator(device)


class _DeviceArguments(TorchFunctionMode):
    """Takes `device="cuda"` out of a call before torch sees it, and puts the result there."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = kwargs.get("device")
        if device is None and function in (_Plain.new_tensor, torch.tensor) and torch.is_tensor(args[0]):
            device = args[0].device
        if device is None or function is torch._C._nn._parse_to or str(device) == "meta":
            result = function(*args, **kwargs)
        elif function in _FROM_HOST_DATA:
            result = _moved(function(*args, **kwargs | {"device": CPU}), to_gpu=_names_gpu(device))
        else:
            result = _flag(function(*args, **kwargs | {"device": CPU}), _names_gpu(device))
        generator = kwargs.get("generator")
        if generator is not None and generator.device.type != result.device.type:
            raise RuntimeError(
                f"Expected a '{result.device.type}' device type for generator "
                f"but found '{generator.device.type}'"
            )
        return result


class _Kernels(TorchDispatchMode):
    """Checks and counts every operation that touches the card, and leaves its results there."""

    def __init__(self, usable):
        super().__init__()
        self._usable = usable

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        operation = function.overloadpacket
        tensors = _tensors((args, kwargs))
        on_host = [tensor for tensor in tensors if not on_gpu(tensor)]
        if len(on_host) == len(tensors):
            return function(*args, **kwargs)
        if operation is aten.copy_ and on_host:
            _counts["uploads" if on_gpu(args[0]) else "waits"] += 1
            return function(*args, **kwargs)
        if not self._usable:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        _counts["kernels"] += not function.is_view
        _counts["waits"] += operation in _WAITING
        if operation is aten.repeat_interleave and kwargs.get("output_size") is None:
            _counts["waits"] += 1
        if operation in _INDEXING and on_gpu(args[0]):
            indices = _tensors(args[1])
            _counts["uploads"] += sum(not on_gpu(index) for index in indices)
            _counts["waits"] += sum(on_gpu(index) and index.dtype == torch.bool for index in indices)
            on_host = [tensor for tensor in on_host if not any(tensor is index for index in indices)]
        # A scalar may stay on the host, unless it is written to.
        written = args[0] if torch.Tag.inplace in function.tags else kwargs.get("out")
        misplaced = any(tensor.ndim or tensor is written for tensor in on_host)
        # In a backward pass, torch's C++ makes its own zeros on what it takes for the gradient's device.
        if misplaced and torch._C._current_graph_task_id() == -1:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {function} got cuda:0 and cpu"
            )
        result = function(*args, **kwargs)
        for tensor in _tensors(result):
            _flag(tensor, True)
        return result


def _tensors(nested):
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]
