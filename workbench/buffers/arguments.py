"""Checks on the indices and priorities that users pass to buffers."""

from typing import Any

import numpy as np
from torch import Tensor


def as_index(index: Any) -> np.ndarray:
    array = index.numpy(force=True) if isinstance(index, Tensor) else np.asarray(index)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"An index must hold integers, not {array.dtype}.")
    return array.astype(np.int64, order="C", copy=False)


def as_floats(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        return values.cpu().double().numpy(force=True)
    return np.asarray(values, dtype=np.float64)


def check_range(index: np.ndarray, size: int) -> None:
    wrong = index[index.view(np.uint64) >= size]  # as unsigned, a negative index is huge
    if wrong.size:
        raise IndexError(
            f"Index {wrong[0]} is out of range: the buffer holds {size} items, numbered from 0."
        )


def paired(index: Any, priority: Any) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices and a priority for each. A single priority stands for all."""
    index, priority = as_index(index).reshape(-1), as_floats(priority)
    if priority.ndim == 0:
        return index, np.full(index.size, priority)
    if priority.size != index.size:
        raise ValueError(
            f"There are {index.size} indices but {priority.size} priorities. "
            "Give one priority for each index, or a single number."
        )
    return index, priority.reshape(-1)
