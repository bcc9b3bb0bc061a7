"""Sampling runs of consecutive steps."""

import numpy as np

from workbench._base.arguments import as_count
from workbench._native import buffers as native
from workbench.buffers.rows import Key, Rows, as_key
from workbench.buffers.samplers import Sampler
from workbench.buffers.storage import Commit

END_KEY = ("next", "done")
TRAJECTORY_KEYS = (("collector", "traj_ids"), ("episode",))


class SliceSampler(Sampler):
    """Draws slices of consecutive steps, each from one episode, every slice with equal chance.

    Steps must be written in time order. An episode may go on from one write to the next, and a
    slice may wrap round the storage's end, but it never joins the newest step to the oldest.
    Episodes shorter than a slice are not drawn.

    The batch size counts steps and must be a multiple of ``slice_len``. The slices lie one after
    another, so ``batch.reshape(-1, slice_len)`` has a row for each.

    Args:
        slice_len: The number of steps in a slice.
        end_key: A flag that is true at an episode's last step.
        traj_key: An id that changes between episodes. The default is
            ``("collector", "traj_ids")`` or ``"episode"``, if the steps have one. They need
            this key or ``end_key``, and must have any key that you name.
    """

    settings = ("slice_len", "end_key", "traj_key")

    def __init__(
        self, slice_len: int, *, end_key: str | Key = END_KEY, traj_key: str | Key | None = None
    ) -> None:
        self._length = as_count(slice_len, "slice_len")
        self.end_key, self.traj_key = end_key, traj_key

    @property
    def slice_len(self) -> int:
        """Fixed, as the steps that can start a slice are noted when they are written."""
        return self._length

    def reset(self, capacity: int) -> None:
        if self._length > capacity:
            raise ValueError(f"slice_len is {self._length}, more than the capacity of {capacity}.")
        super().reset(capacity)
        self._starts = native.SumTree(capacity)  # 1 where a whole slice starts, and 0 elsewhere
        self._run = 0  # the steps so far of the episode that the last write left open
        self._last_id = 0

    def prepare(self, rows: Rows, written: int) -> Commit:
        ends, ids = self._boundaries(rows)
        steps = np.arange(rows.count, dtype=np.int64)
        opens = np.concatenate([[ids[0] != self._last_id], ends[:-1] | (ids[1:] != ids[:-1])])
        # How many steps of its episode each step completes.
        run = steps + 1 - np.maximum.accumulate(np.where(opens, steps, -self._run))
        oldest = written + rows.count - self.capacity
        starts = written + steps[run >= self._length] - (self._length - 1)
        slots = np.concatenate([written + steps, starts[starts >= oldest]]) % self.capacity
        marks = (np.arange(len(slots)) >= rows.count).astype(np.float64)

        def commit() -> None:
            self._starts.update(slots, marks, self.capacity, 0.0, 1.0)
            self._run, self._last_id = 0 if ends[-1] else int(run[-1]), int(ids[-1])

        return commit

    def draw(self, filled: int, size: int | None, rng: np.random.Generator) -> np.ndarray:
        slices, extra = divmod(self._needs(size), self._length)
        if extra:
            raise ValueError(
                f"The batch size counts steps, so it must be a multiple of slice_len "
                f"({self._length}), not {size}."
            )
        if (total := self._starts.total) == 0:
            raise ValueError(
                f"No episode in the buffer has {self._length} steps in a row. "
                "Add more steps, or lower slice_len."
            )
        starts = self._starts.search(rng.random(slices) * total)
        return (starts[:, None] + np.arange(self._length)).reshape(-1) % self.capacity

    def _boundaries(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        id_key = self.traj_key or next((k for k in TRAJECTORY_KEYS if k in rows.columns), None)
        ids = np.zeros(rows.count, np.int64)
        if id_key is not None:
            ids = rows.numbers(as_key(id_key), self)
            if self.end_key == END_KEY and END_KEY not in rows.columns:
                return np.zeros(rows.count, bool), ids
        return rows.numbers(as_key(self.end_key), self) != 0, ids
