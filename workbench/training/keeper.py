"""Keeps a trainer's run folder whole through interrupts, errors and resuming."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from workbench._base import files, random_state
from workbench._base.interrupts import uninterrupted
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank
from workbench.runs import checkpoints, provenance
from workbench.runs.run import Run

logger = logging.getLogger("workbench")


class Keeper:
    """Knows the last whole step, and can always save it.

    Until a step changes the weights or the buffer, all that it has moved is the data position and
    the generators. Those are small, so they are noted at its start and put back if it fails.
    Under ``torchrun``, every rank makes each call, and rank 0 does the writing.
    """

    def __init__(self, run: Run, trainer: Any, resume: bool) -> None:
        self.run, self._trainer = run, trainer
        self._before_step: dict[str, Any] | None = None  # Set while a step is under way.
        self._torn = self._interrupted = False
        self._owns_folder = self._written = False
        if resume and run.path is not None and on_first_rank((run.path / "config.json").exists):
            ranks.on_each_rank(self._resume)

    def begin_step(self) -> None:
        if self._torn:
            raise RuntimeError(
                "The last step was cut off in mid-update, so the weights are between two steps. "
                "Load the model again, and resume from the run's last checkpoint."
            )
        if any(ranks.on_each_rank(lambda: self._interrupted)):
            raise ranks.shared(KeyboardInterrupt())
        self._undo_step()
        on_first_rank(self._open)
        self._before_step = self._state()

    def changing(self) -> None:
        """From here to ``end_step``, there is no whole step to save."""
        self._torn = True

    def end_step(self, row: dict[str, Any], episodes: TensorDict) -> None:
        on_first_rank(self.run.record, row, episodes)
        row |= on_first_rank(row.copy)  # With the timings of rank 0.
        if ranks.rank():
            self.run.metrics.append(row)
        self._before_step, self._torn = None, False
        if self.run.summary["after"] is not None:  # It described an earlier step.
            self.run.summary["after"] = None
            on_first_rank(self.run.write)

    def checkpoint(self) -> None:
        if self.run.path is not None:
            trainer = self._trainer
            parts = (trainer.policy.model, trainer.optimizer, trainer.buffer)
            checkpoints.save(self.run.path, self._state(), *parts)

    @contextmanager
    def training(self) -> Iterator[None]:
        """However the block ends, the folder holds all that was achieved."""
        on_first_rank(self._open)
        together = True
        with self._stopping_between_steps():
            try:
                yield
            except BaseException as error:
                together = ranks.is_shared(error)  # One rank alone cannot save, and must not wait.
                raise
            finally:
                with uninterrupted():
                    self._undo_step()
                    self._trainer.optimizer.zero_grad()
                    if together and ranks.count() > 1:  # The script may go on to use the env.
                        self._restore(on_first_rank(self._state))
                    if together and self.run.path is not None:
                        on_first_rank(self._close, self.run.path)
                        if self.run.metrics and not self._torn:
                            self.checkpoint()

    @contextmanager
    def _stopping_between_steps(self) -> Iterator[None]:
        """Ctrl-C would reach each rank at another point, so there it waits for ``begin_step``."""
        if ranks.count() == 1 or threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGINT, lambda *_: setattr(self, "_interrupted", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
            self._interrupted = False

    def _open(self) -> None:
        if self.run.path is not None and not self._owns_folder:
            provenance.claim(self.run.path, resume=False)  # Another run may have come first.
            self._owns_folder = True
        if not self._written:
            self.run.write()
            self._written = True

    def _close(self, path: Path) -> None:
        if not self.run.metrics:
            if not (path / "rollouts").exists():  # Free the folder for the same command.
                for name in ("metrics.jsonl", "summary.json", "config.json"):
                    (path / name).unlink(missing_ok=True)
                self._owns_folder = self._written = False
            return
        self.run.write()
        with files.replacing(path / "model") as draft:
            self._trainer.policy.save(draft)

    def _undo_step(self) -> None:
        if self._before_step is not None and not self._torn:
            self._restore(self._before_step)
            self._before_step = None

    def _resume(self) -> None:
        assert self.run.path is not None
        saved, trainer = Run.load(self.run.path), self._trainer
        provenance.check_same(saved.config, self.run.config, self.run.path)
        self._owns_folder = True
        if (folder := checkpoints.latest(self.run.path)) is None:
            logger.warning(f"{self.run.path} has no checkpoint yet, so the run starts at step 1.")
            return
        state = checkpoints.load(folder, trainer.policy.model, trainer.optimizer, trainer.buffer)
        if len(saved.metrics) < state["step"]:
            raise ValueError(
                f"{self.run.path} has a checkpoint of step {state['step']}, but metrics for only "
                f"{len(saved.metrics)} steps. Restore metrics.jsonl from a copy."
            )
        self._restore(state)
        self.run.metrics = saved.metrics[: state["step"]]  # Later steps are made again.
        self.run.summary["before"] = saved.summary["before"]
        if len(saved.metrics) == state["step"]:
            self.run.summary["after"] = saved.summary["after"]

    def _state(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "step": len(self.run.metrics),
            "policy_version": trainer.policy.version,
            "env": trainer.env.state_dict(),
            "sampler": random_state.to_text(trainer.sampler.generator.get_state()),
            **random_state.global_states(),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        trainer.policy.version = state["policy_version"]
        trainer.env.load_state_dict(state["env"])
        trainer.sampler.generator.set_state(random_state.from_text(state["sampler"]))
        random_state.restore_globals(state)
