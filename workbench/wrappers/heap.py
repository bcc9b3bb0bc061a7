"""Lets one training pass use the memory that the last one freed."""

import os
import platform

import numpy as np

_PIECE = 30 << 20  # glibc serves up to 32 MiB from its heap, once it has seen such a piece freed.


def hold() -> np.ndarray | None:
    """An array that keeps freed memory in the process for as long as it lives.

    glibc hands the free top of its heap back to the system, so each pass would fault all its
    activations in again, which costs a third of a step. This array lies high above them. Neither it
    nor the room below it takes memory until it is written to, and no setting of malloc changes.
    """
    if platform.libc_ver()[0] != "glibc":
        return None
    room = min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 3, 16 << 30)
    try:
        np.empty(_PIECE + (1 << 20), np.uint8)
        return [np.empty(_PIECE, np.uint8) for _ in range(room // _PIECE + 1)][-1]
    except MemoryError:  # The address space has a limit.
        return None
