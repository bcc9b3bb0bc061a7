"""What the simulated device can do, and the account that it keeps of how it was used."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.multiprocessing.reductions import StorageWeakRef

import workbench

PACKAGE = Path(workbench.__file__).parent
MODES = ("cuda", "t4", "mps")  # A recent NVIDIA card, one without bfloat16, and a Mac.


@dataclass
class Attention:
    """One call of ``scaled_dot_product_attention``."""

    query: tuple
    key: tuple
    fused: bool  # Whether CUDA would run it in its flash or its memory-efficient kernel.


@dataclass
class Card:
    mode: str = "cuda"
    capacity: int = 16 * 2**30
    is_hollow: bool = False  # Whether large tensors are fake; see hollow.py.
    used: int = 0
    peak: int = 0
    # Each of these two counts by the line of the package that caused it.
    waits: Counter = field(default_factory=Counter)
    copies_from_freed: Counter = field(default_factory=Counter)
    attention: list = field(default_factory=list)
    watchers: list = field(default_factory=list)  # Called with each operator and its arguments.
    generator: torch.Generator = field(default_factory=torch.Generator)
    _copies_under_way: list = field(default_factory=list)

    def clear(self):
        """Start the account again. The memory that is in use stays counted."""
        for record in (self.waits, self.copies_from_freed, self.attention, self._copies_under_way):
            record.clear()
        self.peak = self.used

    def allocate(self, size):
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)

    def free(self, size):
        self.used -= size

    def start_copy(self, source):
        """A ``non_blocking`` copy may read its source at any time up to the next wait."""
        self._copies_under_way.append((StorageWeakRef(source.untyped_storage()), _caller()))

    def wait(self):
        self.waits[_caller()] += 1
        self.copies_from_freed.update(
            line for source, line in self._copies_under_way if source.expired()
        )
        self._copies_under_way.clear()


def _caller():
    frame = sys._getframe()
    while frame is not None:
        if frame.f_code.co_filename.startswith(str(PACKAGE)):
            return f"{Path(frame.f_code.co_filename).relative_to(PACKAGE)}:{frame.f_lineno}"
        frame = frame.f_back
    return "elsewhere"


card = Card()
