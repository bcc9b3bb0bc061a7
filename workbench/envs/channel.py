"""Messages between two processes: through a pipe, with large tensors in shared memory."""

import io
import os
import pickle
import shutil
from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDict

_SMALL = 2048  # Bytes. Below this, the pipe is the quicker way.


def _array(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    array: Any = np.ndarray(shape, dtype, data)  # A bytearray is already this tensor's own copy.
    return torch.from_numpy(array if isinstance(data, bytearray) else array.copy())


class TensorPickler(cloudpickle.Pickler):
    """Sends what a notebook cell defined by value, and tensors as plain bytes."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is TensorDict:
            return TensorDict, (dict(obj.items()), tuple(obj.batch_size))
        if obj is _array or obj is TensorDict:
            return NotImplemented  # By name, with no search for where they were defined.
        if type(obj) is not torch.Tensor or not obj.is_cpu or obj.layout != torch.strided:
            return super().reducer_override(obj)
        if obj.dtype == torch.bfloat16:  # numpy has no such type.
            return torch.Tensor.view, (obj.detach().view(torch.int16), obj.dtype)
        array = obj.numpy(force=True)
        small = array.nbytes < _SMALL
        block = array.tobytes() if small else pickle.PickleBuffer(np.ascontiguousarray(array).data)
        return _array, (block, array.dtype.str, array.shape)


class Channel:
    """One end of a connection. Each `send` must be received before the next one."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._outbox: SharedMemory | None = None
        self._inbox: SharedMemory | None = None

    def pack(self, message: Any) -> bytes:
        """The bytes to send. If it cannot be pickled, this raises and nothing has changed."""
        stream, blocks = io.BytesIO(), list[pickle.PickleBuffer]()
        TensorPickler(stream, 5, blocks.append).dump(message)
        views = [block.raw() for block in blocks]
        if not views or not self._make_room(sum(map(len, views))):
            return pickle.dumps((stream.getvalue(), None, [bytes(view) for view in views]))
        assert self._outbox is not None and self._outbox.buf is not None
        spans, end = [], 0
        for view in views:
            start, end = end, end + len(view)
            self._outbox.buf[start:end] = view
            spans.append((start, end))
        return pickle.dumps((stream.getvalue(), self._outbox.name, spans))

    def _make_room(self, size: int) -> bool:
        if self._outbox is None or self._outbox.size < size:
            # Linux kills a process that overfills this, and containers make it small.
            if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free < 8 * size:
                return False
            _release(self._outbox)
            self._outbox = SharedMemory(create=True, size=size + size // 4)
        return True

    def unpack(self, data: bytes) -> Any:
        """The message that the other end packed. It shares no memory with the sender."""
        body, name, parts = pickle.loads(data)
        if name is not None:
            if self._inbox is None or self._inbox.name != name:
                if self._inbox is not None:
                    self._inbox.close()
                self._inbox = SharedMemory(name)
            memory: Any = self._inbox.buf
            parts = [bytearray(memory[start:end]) for start, end in parts]
        return pickle.loads(body, buffers=parts)

    def close(self) -> None:
        """Also removes the other end's memory, in case that end was killed."""
        self.connection.close()
        _release(self._outbox)
        _release(self._inbox)
        self._outbox = self._inbox = None


def _release(memory: SharedMemory | None) -> None:
    if memory is not None:
        memory.close()
        with suppress(FileNotFoundError):  # The other end was first.
            memory.unlink()
