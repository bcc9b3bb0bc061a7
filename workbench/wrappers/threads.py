"""How many threads torch gets."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float | None:
    """The cores' worth of time that a Linux container allows, or None where there is no limit."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, then v1
        try:
            allowed, period = " ".join((cgroup / name).read_text() for name in names).split()
            return int(allowed) / int(period) if int(allowed) > 0 else None
        except (OSError, ValueError):
            continue
    return None


def keep_to_quota() -> None:
    """Torch counts the host's cores, and threads past a container's quota only stall each other."""
    quota = cpu_quota()
    if quota and "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > math.ceil(quota):
        torch.set_num_threads(math.ceil(quota))


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Leave the cores to the kernels. Torch's idle threads would spin on them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
