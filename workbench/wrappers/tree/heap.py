"""Lets one training pass use the memory that the last one freed."""

import os
import platform

from torch import UntypedStorage

_PIECE = 30 << 20  # glibc serves up to 32 MiB from its heap, once it has seen such a piece freed.


def hold() -> UntypedStorage | None:
    """A block that keeps freed memory in the process for as long as it lives.

    glibc hands the free top of its heap back to the system, so each pass would fault all its
    activations in again, which costs a third of a step. This block lies high above them. Neither it
    nor the room below it takes memory until it is written to, and no setting of malloc changes.
    numpy would not do: it asks for huge pages, which the kernel then fills in little by little.
    """
    if platform.libc_ver()[0] != "glibc":
        return None
    import resource  # Windows has none.

    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if set(limits) != {resource.RLIM_INFINITY}:  # The reserve would count toward the limit.
        return None
    room = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3, 16 << 30)
    try:
        UntypedStorage(_PIECE + (1 << 20), device="cpu")
        return [UntypedStorage(_PIECE, device="cpu") for _ in range(room // _PIECE + 1)][-1]
    except RuntimeError:  # The system does not overcommit memory.
        return None
