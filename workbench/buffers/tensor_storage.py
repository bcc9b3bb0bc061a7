"""Storages that keep each tensor leaf in one block: in memory, on a device or in a file."""

import errno
import math
import mmap
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from workbench._native import buffers as native
from workbench.buffers.rows import Column, Key, Rows, as_array
from workbench.buffers.storage import Commit, Leaf, Storage, own_copies


@dataclass
class _Blocks:
    tensors: dict[Key, Tensor] = field(default_factory=dict)
    arrays: dict[Key, np.ndarray] = field(default_factory=dict)  # the same memory, if on the CPU
    objects: dict[Key, dict[int, Any]] = field(default_factory=dict)


def _worth_threads(nbytes: int) -> bool:
    """Whether torch should make this copy. A large one is bound by a core's share of the memory
    bandwidth, and threads of our own would compete with torch's, which spin between operations.
    """
    return nbytes >= 1 << 19 and torch.get_num_threads() > 1


class LazyTensorStorage(Storage):
    """Keeps each tensor leaf in one block, which the first write allocates.

    Tensors are copied in and out. Other leaves, such as strings, are kept by reference.

    Args:
        capacity: The most items to keep.
        device: Where the blocks live, and so where samples arrive.
    """

    def __init__(self, capacity: int, *, device: torch.device | str = "cpu") -> None:
        super().__init__(capacity)
        self._device = torch.device(device)
        self._native = self._device.type == "cpu"

    def reset(self) -> None:
        super().reset()
        self._blocks = _Blocks()

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks.tensors.values())

    def read(self, index: np.ndarray) -> Rows:
        blocks, count = self._blocks, len(index)
        columns: dict[Key, Column] = {}
        arrays, outs = [], []
        for key, block in blocks.tensors.items():
            array = blocks.arrays.get(key)
            if array is None or _worth_threads(array.nbytes // self.capacity * count):
                columns[key] = block.index_select(0, torch.from_numpy(index).to(self._device))
            else:
                arrays.append(array)
                outs.append(np.empty((count, *array.shape[1:]), array.dtype))
                out = torch.from_numpy(outs[-1])
                columns[key] = out if out.dtype is block.dtype else out.view(block.dtype)
        native.gather(arrays, self.capacity, index, outs)
        for key, objects in blocks.objects.items():
            columns[key] = own_copies(objects[slot] for slot in index.tolist())
        return Rows(count, self.shape, columns)

    def _prepare(self, rows: Rows, start: int, leaves: dict[Key, Leaf]) -> Commit:
        blocks = self._blocks if self.leaves else self._lay_out(leaves)
        objects = {key: own_copies(rows.columns[key]) for key in blocks.objects}
        arrays, pieces, by_torch = [], [], []
        for key, block in blocks.tensors.items():
            column, array = rows.columns[key], blocks.arrays.get(key)
            if not isinstance(column, Tensor) and array is None:
                column = torch.stack(column)
            if isinstance(column, Tensor) and (array is None or _worth_threads(column.nbytes)):
                by_torch.append((block, column.to(self._device)))
            else:
                arrays.append(blocks.arrays[key])
                pieces.append([*map(as_array, [column] if isinstance(column, Tensor) else column)])

        def commit() -> None:
            native.write(arrays, self.capacity, start, rows.count, pieces)
            for block, tensor in by_torch:
                if (first := self.capacity - start) < rows.count:
                    block[start:], block[: rows.count - first] = tensor[:first], tensor[first:]
                else:
                    block[start : start + rows.count] = tensor
            for key, values in objects.items():
                for at, value in enumerate(values, start):
                    blocks.objects[key][at % self.capacity] = value
            self._blocks = blocks

        return commit

    # A block made in inference mode, as a collector's first write may be, could not be changed.
    @torch.inference_mode(False)
    def _lay_out(self, leaves: dict[Key, Leaf]) -> _Blocks:
        blocks = _Blocks()
        for key, (dtype, shape) in leaves.items():
            if dtype is None:
                blocks.objects[key] = {}
            elif -1 not in shape:
                size = self.capacity * math.prod(shape) * dtype.itemsize
                block = self._allocate(size).view(dtype) if size else torch.empty(0, dtype=dtype)
                blocks.tensors[key] = block.view(self.capacity, *shape).to(self._device)
        if self._native:
            blocks.arrays = {key: as_array(block) for key, block in blocks.tensors.items()}
        return blocks

    def _allocate(self, size: int) -> Tensor:
        if not self._native:
            return torch.empty(size, dtype=torch.uint8, device=self._device)
        try:
            # numpy asks for huge pages where there are any, which speeds up scattered reads.
            return torch.from_numpy(np.empty(size, np.uint8))
        except (MemoryError, ValueError) as error:
            raise MemoryError(
                f"There is no room in memory for {size:,} bytes ({self.capacity:,} items). "
                "Lower the capacity, or use LazyMemmapStorage."
            ) from error


class LazyMemmapStorage(LazyTensorStorage):
    """Keeps each tensor leaf in a memory-mapped file, so the buffer may be larger than memory.

    The first write reserves all of the disk space, so a full disk raises then and never later.
    The files are temporary: use ``ReplayBuffer.save`` to keep the data.

    Args:
        capacity: The most items to keep.
        scratch_dir: A folder on the disk to use. The default is the system's temporary folder.
    """

    def __init__(self, capacity: int, scratch_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__(capacity)
        self.scratch_dir = Path(scratch_dir or tempfile.gettempdir()).expanduser().absolute()

    def _allocate(self, size: int) -> Tensor:
        try:
            self.scratch_dir.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(self.scratch_dir).free) < size:
                raise OSError(errno.ENOSPC, f"the disk has only {free:,} free")
            with tempfile.TemporaryFile(dir=self.scratch_dir) as file:
                _reserve(file, size)
                return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Could not reserve {size:,} bytes in {self.scratch_dir}: {error.strerror}. "
                "Free some space, lower the capacity or choose another scratch_dir.",
            ) from error


def _reserve(file: IO[bytes], size: int) -> None:
    """Claims real blocks: writing to a mapped hole on a full disk would kill the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
                raise
    zeros = memoryview(bytes(min(size, 1 << 24)))
    for start in range(0, size, len(zeros)):
        file.write(zeros[: size - start])
    file.flush()
