"""Turning a device name into a device that exists."""

import torch


def resolve_device(device: str | torch.device) -> torch.device:
    """`auto` is CUDA where there is one. Asking for CUDA without one raises `ValueError`."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be auto, cpu or cuda.")
    resolved = torch.device(device)
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch finds no such GPU here. Use cpu or auto.")
    return resolved
