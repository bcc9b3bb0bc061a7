"""What a device can do. The package asks these questions, and not for a device's name."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

_in_transit: dict[int, Tensor] = {}  # The sources of copies that may not have been read yet.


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


def uses_tf32(device: torch.device) -> bool:
    """Whether the user has let an accelerator round the inputs of float32 products."""
    return is_asynchronous(device) and torch.backends.cuda.matmul.fp32_precision == "tf32"


def is_asynchronous(device: torch.device) -> bool:
    """Whether the host queues work for the device, so that each wait and each new shape costs."""
    return device.type != "cpu"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host without waiting for the device.

    MPS may read the source at any time up to the next wait, so it is kept until a ``fetch``.
    """
    if not is_asynchronous(device):
        return tensor
    if len(_in_transit) >= 256:
        fetch(torch.zeros((), device=device))
    sent = tensor.to(device, non_blocking=True)
    _in_transit[id(tensor)] = tensor
    return sent


def fetch(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host, which waits for all that the device has been given."""
    if tensor.is_cpu:
        return tensor
    arrived, fetched = list(_in_transit), tensor.cpu()
    for key in arrived:
        _in_transit.pop(key, None)
    return fetched


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take on a device."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):  # What torch has cached is free too.
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return module.mem_get_info(device)[0] + cached
    if hasattr(module, "recommended_max_memory"):
        return module.recommended_max_memory() - module.current_allocated_memory()
    return min(psutil.virtual_memory().available, most_memory(torch.device("cpu")))


def most_memory(device: torch.device) -> int:
    """``free_memory``, with what the host could find by swapping other programs out."""
    if is_asynchronous(device):
        return free_memory(device)
    most = psutil.virtual_memory().total + psutil.swap_memory().total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's limit.
        with suppress(OSError, ValueError):
            most = min(most, int(Path("/sys/fs/cgroup", name).read_text()))
    return most - psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an error of its own for this, but its libraries, MPS and CPUs have only words."""
    phrases = ("out of memory", "_ALLOC_FAILED", "Invalid buffer size", "DefaultCPUAllocator")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
