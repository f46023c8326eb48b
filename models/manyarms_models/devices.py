"""Turning a device name into a device that works."""

import logging

import torch

logger = logging.getLogger(__name__)


def resolve_device(device: str | torch.device) -> torch.device:
    """Resolve a device name, and test a GPU with a small computation. Call it where the work runs.

    Args:
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for CUDA where it works and otherwise the CPU.

    Raises:
        ValueError: If the name is unknown, or names a GPU that is missing or that torch cannot use.
    """
    if device == "auto":
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if fault := _fault_of(torch.device("cuda")):
            logger.warning("Using the CPU, since torch cannot compute on the GPU here: %s", fault)
        return torch.device("cpu" if fault else "cuda")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be auto, cpu or cuda.")
    resolved = torch.device(device)
    if resolved.type == "cpu":
        return resolved
    if (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch finds no such GPU here. Use cpu or auto.")
    if fault := _fault_of(resolved):
        raise ValueError(
            f"device is {device}, but torch {torch.__version__} cannot compute on that GPU: {fault}. "
            "Install a build of torch that suits the card and its driver, or use cpu."
        )
    return resolved


def _fault_of(gpu: torch.device) -> str | None:
    """Run a small computation on a GPU, and return its error message, or `None` if it works.

    This is needed because torch also lists GPUs that it has no kernels for.
    """
    try:
        ones = torch.ones(2, 2, device=gpu)
        (ones @ ones).sum().item()
    except RuntimeError as error:
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return None
