"""What a device can do. The package asks these questions, and not for a device's name."""

import os

import torch


def pick_device() -> torch.device:
    """The accelerator that torch finds, such as CUDA or MPS, or else the CPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None:
        return torch.device("cpu")
    count = torch.accelerator.device_count()
    return torch.device(found.type, int(os.environ.get("LOCAL_RANK", 0)) % count)


def has_bfloat16(device: torch.device) -> bool:
    """Whether an accelerator computes in bfloat16 itself. A T4 only emulates it."""
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return supported is not None and supported(including_emulation=False)
