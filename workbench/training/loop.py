"""The one training loop. An algorithm is a source of batches and an update."""

import copy
import json
import math
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from tensordict import TensorDictBase
from tqdm.auto import tqdm

from workbench._base import random_state
from workbench._base.arguments import as_count
from workbench._base.interrupts import exiting_cleanly, uninterrupted
from workbench._base.progress import bars_as_text
from workbench.distributed import ranks
from workbench.distributed.ranks import on_first_rank
from workbench.runs import checkpoints, folder
from workbench.runs.metrics import Clock
from workbench.runs.run import Run
from workbench.runs.state import Stateful, map_leaves, restore, split

_SAVING = "Stopping once the run is saved. Interrupt again to force."
_STOPPING = "Stopping after this step. Interrupt again to force."


@runtime_checkable
class Algorithm(Protocol):
    """What a ``Loop`` trains. Any object with these three methods will do."""

    def update(self, batch: Any, /) -> Mapping[str, Any]:
        """Do one step's learning, and return its metrics as numbers by name."""

    def state_dict(self) -> dict[str, Any]:
        """Any modules, optimisers, replay buffers, tensors and plain values, in a dict."""

    def load_state_dict(self, state: dict[str, Any], /) -> Any:
        """Go on from what ``state_dict`` returned. Live objects in it are restored already."""


@runtime_checkable
class _KnowsIfWhole(Protocol):
    """An algorithm that can tell whether an update that raised had changed anything yet."""

    in_mid_update: bool


@runtime_checkable
class _FollowsUpdates(Protocol):
    """A source with work to do after each update, or with metrics of its own."""

    def after_update(self) -> Mapping[str, Any]: ...


@runtime_checkable
class _FollowsRuns(Protocol):
    """A callback that also wants the run when ``train`` starts, as there may be no step left."""

    def on_start(self, run: Run, /) -> Any: ...


class Loop:
    """Trains an algorithm, and gives it a run folder, resuming, clean interrupts and callbacks.

    Each step is ``algorithm.update(source(step))``. Under ``torchrun`` every rank runs the loop,
    and rank 0 writes the folder and calls the callbacks.

    Args:
        source: A function from the step's number, counted from 1, to a batch. A source that has
            state also has ``state_dict`` and ``load_state_dict``.
        algorithm: An ``Algorithm``.
        out: A folder for the run. Without one, the run is kept in memory and nothing is written.
        resume: Continue the run in ``out``, or start it if there is none yet.
        checkpoint_every: Steps between checkpoints. There is always one when training stops.
        callbacks: Functions of the ``Run``, called after each step.
        config: Settings to record, as values that JSON can hold. A resumed run must have the same.
            A function that returns them is called again for each checkpoint.
        evaluate: Measures the model before and after training, and returns figures by name.
        eval_every: Also evaluate after this many steps, and add the first figure to the metrics.
        save_model: Writes the model into the folder that it is given, when training stops.
        keep_checkpoints: How many of the latest checkpoints to keep: 1, or as many as before.
        keep_best: Also keep the checkpoint whose evaluation had the highest first figure, or the
            lowest if that is a loss.
        keep_batches: Keep each step's batch, a flat TensorDict, for ``run.rollout(step)``.
        clock: Adds the step's seconds, and those of its phases, to the metrics.

    Example:
        >>> class Counter:
        ...     total = 0
        ...     def update(self, batch):
        ...         self.total += batch
        ...         return {"total": self.total}
        ...     def state_dict(self):
        ...         return {"total": self.total}
        ...     def load_state_dict(self, state):
        ...         self.total = state["total"]
        >>> wb.Loop(lambda step: step, Counter()).train(3, progress=False).metrics[-1]
        {'step': 3, 'total': 6}
    """

    def __init__(
        self,
        source: Callable[[int], Any],
        algorithm: Algorithm,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        checkpoint_every: int = 25,
        callbacks: Sequence[Callable[[Run], Any]] = (),
        *,
        config: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        evaluate: Callable[[], Mapping[str, Any] | None] | None = None,
        eval_every: int | None = None,
        save_model: Callable[[Path], Any] | None = None,
        keep_checkpoints: int | None = None,
        keep_best: bool = False,
        keep_batches: bool = False,
        clock: Clock | None = None,
    ) -> None:
        if not callable(source) or not isinstance(algorithm, Algorithm):
            raise TypeError(
                "Loop takes a function from the step's number to a batch, and then an object with "
                f"update, state_dict and load_state_dict. It got {source!r:.60} and "
                f"{algorithm!r:.60}."
            )
        if resume and out is None:
            raise ValueError("resume=True needs out=, the folder of the run to continue.")
        if (eval_every or keep_best) and evaluate is None:
            raise ValueError(
                "eval_every and keep_best need evaluate=, a function that measures the model."
            )
        self.source, self.algorithm, self.callbacks = source, algorithm, list(callbacks)
        self.checkpoint_every = as_count(checkpoint_every, "checkpoint_every")
        self.eval_every = None if eval_every is None else as_count(eval_every, "eval_every")
        keep = None if keep_checkpoints is None else as_count(keep_checkpoints, "keep_checkpoints")
        self._measure, self._keep_batches, self._clock = evaluate, keep_batches, clock
        self._update_was_cut_off = False
        self._describe = config if callable(config) else lambda: config or {}
        if "format" in (settings := self._describe()):
            raise ValueError('"format" is the run folder\'s version. Rename that key of config.')
        self.run, self._folder = Run(settings), None
        if out is not None:
            checkpoints.encode(split(self._state()))  # What cannot be saved is refused now.
            resume = resume and on_first_rank(Path(out).expanduser().is_dir)
            self.run.path = path = on_first_rank(folder.claim, out, resume)
            self._folder = folder.RunFolder(self.run, path, save_model, keep, keep_best)
            if resume and on_first_rank((path / "config.json").exists):
                self._folder.resume(self._state())

    def step(self) -> dict[str, Any]:
        """Take one step, and return its metrics."""
        if self._update_was_cut_off:
            raise RuntimeError(
                "The last step was cut off in mid-update, so the weights are between two steps. "
                "Load the model again, and resume from the run's last checkpoint."
            )
        row = {"step": len(self.run.metrics) + 1}
        clock = self._clock or Clock()
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            self._writing(),
            self._undone_if_it_fails(),
        ):
            clock.restart()
            with clock("sample"):
                batch = self.source(row["step"])
            if self._keep_batches and not (isinstance(batch, TensorDictBase) and batch.ndim == 1):
                raise TypeError(f"keep_batches needs a flat TensorDict, not {batch!r:.60}.")
            with uninterrupted(_STOPPING):
                returned = self._update(batch)
                try:
                    row |= _as_numbers(returned, "update")
                    if isinstance(self.source, _FollowsUpdates):
                        row |= _as_numbers(self.source.after_update() or {}, "after_update")
                finally:  # The step is whole, even with bad metrics or a lost sampler.
                    self._record(row | clock.read() if self._clock else row, batch)
        return self.run.metrics[-1]

    def train(self, steps: int, progress: bool = True) -> Run:
        """Train until the run has ``steps`` steps in all, and return the run.

        On Ctrl-C, SIGTERM, SIGHUP or an error, the run's folder keeps the metrics, the model and a
        checkpoint of the last whole step, and the attribute ``run`` has the run so far.
        """
        run, least = self.run, max(len(self.run.metrics), 1)
        if isinstance(steps, float) and math.isfinite(steps):  # Such as 1e3, or rows / size.
            steps = math.ceil(steps)
        if steps != math.inf:
            steps = as_count(steps, "steps, the run's total,", least)
        run.config["steps"] = steps
        quiet = not progress or ranks.rank() > 0
        with (
            bars_as_text(),
            exiting_cleanly(),
            self._writing(),
            self._saved_however_it_ends() as stop_if_asked,
            tqdm(total=steps, initial=len(run.metrics), unit="step", disable=quiet) as bar,
        ):
            if not run.metrics:
                bar.set_postfix_str("evaluating" if self._measure else "")
                run.summary["before"] = self._evaluate()
                on_first_rank(run.write)
                bar.unpause()
            callbacks: list[object] = [*self.callbacks]
            starts = [each.on_start for each in callbacks if isinstance(each, _FollowsRuns)]
            on_first_rank(self._call_back, starts)
            while len(run.metrics) < steps:
                row, figures = self.step(), None
                if self.eval_every and row["step"] % self.eval_every == 0:
                    figures = self._evaluate()
                    for name, value in list((figures or {}).items())[:1]:
                        row[f"eval/{name}" if name in row else name] = value
                    on_first_rank(run.write)
                is_best = figures and self._folder and self._folder.is_best(figures)
                if is_best or row["step"] % self.checkpoint_every == 0:
                    self._checkpoint(figures)
                bar.set_postfix(dict(list(row.items())[1:2]), refresh=False)
                bar.update()
                on_first_rank(self._call_back, self.callbacks)
                stop_if_asked()
            if not self._update_was_cut_off:
                run.summary["after"] = self._evaluate()
        return run

    def _update(self, batch: Any) -> Mapping[str, Any]:
        algorithm = self.algorithm
        self._update_was_cut_off = True  # Until the step has been recorded.
        try:
            return algorithm.update(batch)
        except BaseException:
            if isinstance(algorithm, _KnowsIfWhole):
                self._update_was_cut_off = algorithm.in_mid_update
            raise
        finally:
            torch.clear_autocast_cache()  # In the caller's autocast, it holds the old weights.

    def _record(self, row: dict[str, Any], batch: Any) -> None:
        """The step counts from here on, even if the disk has no room for it."""
        row |= on_first_rank(row.copy)  # With the timings of rank 0.
        kept, described = batch if self._keep_batches else None, self.run.summary["after"]
        self._update_was_cut_off, self.run.summary["after"] = False, None
        if ranks.rank():
            self.run.metrics.append(row if kept is None else row | {"episodes": len(kept)})
        on_first_rank(self.run.record, row, kept)
        if described is not None:  # The summary on the disk is of an earlier step.
            on_first_rank(self.run.write)

    def _evaluate(self) -> Any:
        with random_state.preserved():
            figures = on_first_rank(self._measure) if self._measure else None
        if figures is None:
            return None
        first = dict(list(figures.items())[:1]) if isinstance(figures, Mapping) else figures
        numbers = _as_numbers(first, "evaluate")  # The others may be anything that JSON holds.
        return json.loads(json.dumps({**figures, **numbers}, default=lambda each: each.tolist()))

    def _call_back(self, callbacks: Sequence[Callable[[Run], Any]]) -> None:
        with random_state.side_stream(len(self.run.metrics)):
            for callback in callbacks:
                callback(self.run)

    @contextmanager
    def _undone_if_it_fails(self) -> Iterator[None]:
        """Until a step changes the algorithm, it has moved only the source and the generators.

        Those are small, so they are noted here and put back. A replay buffer is too large for
        that, so with one in the source, an interrupt waits for the whole step.
        """
        steps, position = len(self.run.metrics), self._position()
        self._update_was_cut_off = position is None
        try:
            with uninterrupted(_STOPPING) if position is None else nullcontext():
                yield
        except BaseException:
            if len(self.run.metrics) == steps and position is None:
                self._update_was_cut_off = True
            elif len(self.run.metrics) == steps and not self._update_was_cut_off:
                self._go_to(position)
            raise

    @contextmanager
    def _saved_however_it_ends(self) -> Iterator[Callable[[], None]]:
        """Yields a function to call between steps.

        A signal would reach each rank at another point, so under ``torchrun`` it waits for that
        function, which passes it on to every rank.
        """
        together, several = True, ranks.count() > 1
        with ExitStack() as stack:
            waiting = stack.enter_context(uninterrupted(second_forces=False)) if several else []

            def stop_if_asked() -> None:
                if number := max(ranks.on_each_rank(lambda: waiting[0].args[0] if waiting else 0)):
                    try:
                        signal.raise_signal(number)
                        waiting.pop()()
                    except BaseException as stop:
                        raise ranks.shared(stop) from None

            try:
                yield stop_if_asked
            except BaseException as error:
                together = ranks.is_shared(error)  # One rank alone cannot save, and must not wait.
                raise
            finally:
                with uninterrupted(_SAVING):
                    if together and several:  # The script may go on to use the source.
                        self._go_to(on_first_rank(self._position))
                    if together and self._folder:
                        last = partial(self._checkpoint, self.run.summary["after"])
                        self._folder.finish(None if self._update_was_cut_off else last)

    def _writing(self) -> AbstractContextManager[None]:
        return self._folder.writing() if self._folder else nullcontext()

    def _checkpoint(self, figures: Mapping[str, Any] | None) -> None:
        if self._folder:
            with uninterrupted(_SAVING):
                self._folder.checkpoint(self._state(), self._describe(), figures)

    def _state(self) -> dict[str, Any]:
        source = self.source if isinstance(self.source, Stateful) else None
        return {
            "algorithm": self.algorithm,
            "source": source,
            "random": random_state.GlobalGenerators(),
        }

    def _position(self) -> dict[str, Any] | None:
        """A copy of the state of the source and the generators, unless it holds a buffer."""
        parts = split(self._state() | {"algorithm": None})
        tensors = {path: tensor.detach().clone() for path, tensor in parts.tensors.items()}
        return None if parts.buffers else map_leaves(tensors.get, copy.deepcopy(parts.outline))

    def _go_to(self, position: dict[str, Any] | None) -> None:
        if position is not None:
            restore(self._state() | {"algorithm": None}, position)


def _as_numbers(metrics: Any, method: str) -> dict[str, Any]:
    try:
        return {
            str(name): int(value) if isinstance(value, Integral) else value if value is None
            else float(value.detach() if hasattr(value, "detach") else value)
            for name, value in metrics.items()
            if name != "step"
        }  # fmt: skip
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise TypeError(
            f'{method} must return a dict of single numbers, such as {{"loss": 0.5}}, not '
            f"{metrics!r:.200}."
        ) from None
