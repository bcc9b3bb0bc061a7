"""The sum tree behind prioritised sampling, on tensors."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench._base.arguments import as_count
from workbench._native import buffers as native
from workbench.buffers.arguments import as_floats, as_index, paired


class SumTree:
    """Priorities that can be changed, and searched by running sum, in logarithmic time.

    Searching for a mass drawn evenly from 0 to :attr:`total` picks each slot in proportion to its
    priority. The tree is float64, lives on the CPU, and answers on its argument's device.

    Args:
        capacity: The number of slots. Each starts at priority 0.

    Example:
        >>> tree = SumTree(4)
        >>> tree.update(torch.tensor([0, 2]), torch.tensor([1.0, 3.0]))
        >>> tree.search(torch.tensor([0.5, 1.0, 4.0]))
        tensor([0, 2, 2])
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = as_count(capacity, "capacity")
        self._tree = native.SumTree(self.capacity)

    def __len__(self) -> int:
        return self.capacity

    def __repr__(self) -> str:
        return f"SumTree(capacity={self.capacity}, total={self.total})"

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return self._tree.total

    @property
    def smallest(self) -> float:
        """The smallest priority above 0, or infinity if there is none."""
        return self._tree.smallest

    def __getitem__(self, index: Tensor | int) -> Tensor:
        """The priorities in the given slots."""
        slots = as_index(index)
        return _beside(index, self._tree.get(slots).reshape(slots.shape))

    def update(self, index: Tensor | int, priority: Tensor | float) -> None:
        """Sets priorities. The last of a repeated index wins.

        An index out of range, or a negative or non-finite priority, raises and changes nothing.
        """
        self._tree.update(*paired(index, priority), self.capacity, 0.0, 1.0)

    def search(self, mass: Tensor | float) -> Tensor:
        """For each mass, the first slot at which the running sum of priorities exceeds it.

        A mass may be anything from 0 to :attr:`total`, both included; the total gives the last
        slot that has a priority. A slot with priority 0 is never returned.
        """
        masses, total = as_floats(mass), self.total
        # In float32, the total and so `torch.rand(n) * total` may round up past the true total.
        if isinstance(mass, Tensor) and mass.is_floating_point():
            rounded = mass.new_tensor(total).item()
            if total < masses.max(initial=0) <= rounded < math.inf:
                masses = np.asarray(masses.clip(max=total))
        return _beside(mass, self._tree.search(masses).reshape(masses.shape))


def _beside(argument: Any, result: Any) -> Tensor:
    device = argument.device if isinstance(argument, Tensor) else None
    try:
        return torch.as_tensor(result, device=device)
    except TypeError:  # MPS has no float64.
        return torch.as_tensor(result).float().to(device)
