"""Callbacks that report on a run. A callback is any function of the run, called after each step."""

import sys
from typing import Any

from tqdm.auto import tqdm

from workbench.runs.run import Run


class TensorBoard:
    """Logs every metric to ``folder``, by default ``tensorboard/`` in the run's folder."""

    def __init__(self, folder: str | None = None) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            raise ImportError("Install TensorBoard with: pip install tensorboard") from None
        self._open, self._folder = SummaryWriter, folder
        self._writer: Any = None

    def __call__(self, run: Run) -> None:
        row = run.metrics[-1]
        if self._writer is None:
            folder = self._folder or (run.path and run.path / "tensorboard")
            # After a resume, the steps that were lost are taken out of the curves.
            self._writer = self._open(folder, purge_step=row["step"])
        for key, value in row.items():
            if key != "step" and value is not None:
                self._writer.add_scalar(key, value, row["step"])
        self._writer.flush()


class Warnings:
    """Says what ``run.diagnose()`` finds, each fault once."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def __call__(self, run: Run) -> None:
        for fault in run.diagnose():
            if fault.name not in self._said:
                self._said.add(fault.name)
                tqdm.write(f"Warning at step {len(run.metrics)}: {fault}", file=sys.stderr)
