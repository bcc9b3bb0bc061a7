"""Whatever happens to a run, in whatever order, no finished step, model or user's file is lost.

For a long search, set WORKBENCH_HISTORIES to the number of histories to try.
"""

import os
import shutil
import signal
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, event, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import workbench as wb
from tests.runs.folders import contents, total_in, totals, walk
from workbench._base.interrupts import handlers_kept
from workbench.runs.folder import describe
from workbench.runs.run import step_of_model


class Killed(BaseException):
    pass


class Disk:
    """From some operation on, it is full, or takes no change at all, as if the process had died."""

    fault, left = None, 0

    def __init__(self):
        sys.addaudithook(self.hear)

    def hear(self, name, args):
        if self.fault is None:
            return
        grows = name == "os.mkdir" or (name == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        changes = grows or name in ("os.rename", "os.remove", "os.rmdir")
        if changes and not str(args[0]).endswith(".lock") and "__pycache__" not in str(args[0]):
            self.operate(grows)

    def operate(self, grows):
        self.left -= 1
        if self.left < 0 and self.fault == "kill":
            raise Killed
        if self.left < 0 and grows:
            raise OSError(28, "No space left on device")

    def flush(self, descriptor):
        if self.fault and self.left == 0:  # The last bytes did not arrive.
            os.ftruncate(descriptor, max(0, os.fstat(descriptor).st_size - 3))
        if self.fault:
            self.operate(True)

    @contextmanager
    def failing(self, fault, after):
        self.fault, self.left = fault, after
        try:
            with patch("os.fsync", self.flush):
                yield
        finally:
            self.fault = None


disk = cache(Disk)  # An audit hook cannot be removed, so there is only one.
PLACES = [
    *("notes.txt", "model/README.md", "model/a.json", "model/more/notes", "checkpoints/best/x"),
    *("checkpoints/{last}/notes", "checkpoints/{last}/model/a.json", "checkpoints/{next}/notes"),
    *("checkpoints/{next}/tensors.safetensors", "checkpoints/{last}-best/state.json"),
]
STEPS, OPERATIONS = st.integers(0, 4), st.sampled_from(range(120))


class History(RuleBasedStateMachine):
    @initialize(keep=st.integers(1, 3), best=st.booleans(), every=st.integers(1, 3))
    def begin(self, keep, best, every):
        self.root = Path(mkdtemp())
        self.path, self.loop, self.moves = self.root / "run", None, 0
        self.options = dict(keep_checkpoints=keep, keep_best=best, checkpoint_every=every)
        self.checkpoint = self.model = 0  # The latest steps that were ever saved.
        self.yours, self.originals, self.tidied = {}, {}, False
        self.path.mkdir()

    def teardown(self):
        if hasattr(self, "root"):
            shutil.rmtree(self.root)

    def open(self):
        """The loop that is still in memory, or a new one. None if that is rightly refused."""
        if self.loop is None:
            before = contents(self.path)
            try:
                self.loop = walk(self.path, resume=True, eval_every=2, **self.options)
            except (FileNotFoundError, FileExistsError):
                event("refused")
                lost = self.tidied or (self.path / "model").exists()
                assert lost and contents(self.path) == before
                assert self.tidied or not self.checkpoint
                return None
            assert len(self.loop.run.metrics) == self.checkpoint
        return self.loop

    def go(self, more, fault=None, after=0):
        with disk().failing(fault, after):
            self.loop.train(max(1, len(self.loop.run.metrics) + more), progress=False)

    def assert_all_is_saved(self):
        run = self.loop.run
        step = len(run.metrics)
        assert run.checkpoint_steps[-1] == step and wb.Run.load(self.path).metrics == run.metrics
        assert total_in(run.model_folder(step)) == totals()[step]
        assert len(run.checkpoint_steps) <= self.options["keep_checkpoints"] + 1
        if run.best_step and not self.tidied:
            assert total_in(run.model_folder("best")) == totals()[run.best_step]

    @rule(more=STEPS)
    def train(self, more):
        if self.open():
            self.go(more)
            self.assert_all_is_saved()

    @rule(more=STEPS, number=st.sampled_from([signal.SIGINT, signal.SIGTERM, signal.SIGHUP]))
    def stop(self, more, number):
        if loop := self.open():
            last = len(loop.run.metrics) + 1 + more
            stop = [lambda run: len(run.metrics) == last and signal.raise_signal(number)]
            stops = pytest.raises((KeyboardInterrupt, SystemExit))
            with patch.object(loop, "callbacks", stop), stops:
                self.go(more + 3)
            assert len(loop.run.metrics) == last
            self.assert_all_is_saved()

    @rule(more=STEPS, after=OPERATIONS)
    def kill(self, more, after):
        if self.open():
            with suppress(Killed):
                self.go(more, "kill", after)
            event(f"killed: {disk().left < 0}")
            self.loop = None

    @rule(more=STEPS, after=OPERATIONS, frees_space=st.booleans())
    def fill_the_disk(self, more, after, frees_space):
        if self.open():
            with suppress(OSError):
                self.go(more, "full", after)
            event(f"the disk filled: {disk().left < 0}")
            if frees_space:
                self.go(0)
                self.assert_all_is_saved()
            else:
                self.loop = None

    @rule()
    def start_a_new_process(self):
        self.loop = None

    @rule(copy=st.booleans())
    def go_on_elsewhere(self, copy):
        self.moves += 1
        old, self.path, self.loop = self.path, self.root / f"run {self.moves}", None
        (shutil.copytree if copy else os.rename)(old, self.path)
        self.originals[old] = contents(old)

    @rule(place=st.sampled_from(PLACES))
    def add_a_file(self, place):
        last, following = (f"step-{self.checkpoint + n:06d}" for n in (0, 1))
        name = place.format(last=last, next=following)
        if self.checkpoint and name not in self.yours and not (self.path / name).exists():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(self.yours.setdefault(name, f"mine, at {name}"))

    @rule(part=st.sampled_from(["model", "checkpoints", "summary.json", "saved.json", "last"]))
    def delete(self, part):
        part = f"checkpoints/step-{self.checkpoint:06d}" if part == "last" else part
        if (path := self.path / part).exists():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.yours = {k: v for k, v in self.yours.items() if not k.startswith(f"{part}/")}
            self.tidied |= part.startswith("checkpoints")
            self.checkpoint = max(wb.Run({}, self.path).checkpoint_steps, default=0)
            self.model = step_of_model(self.path / "model")

    @invariant()
    def nothing_is_lost(self):
        for name, text in self.yours.items():
            places = [self.path / name, *self.path.glob(f"{name}.yours-*")]
            assert text.encode() in [path.read_bytes() for path in places if path.exists()]
        assert all(contents(path) == was for path, was in self.originals.items())
        if not (self.path / "config.json").exists():
            assert not self.checkpoint
            return
        run, said = wb.Run.load(self.path), describe(self.path)
        checkpoint = max(run.checkpoint_steps, default=0)
        assert self.checkpoint <= checkpoint <= len(run.metrics)
        assert all(row["total"] == totals()[n] for n, row in enumerate(run.metrics, 1))
        assert (f"a checkpoint of step {checkpoint}" if checkpoint else "no checkpoint") in said
        if model := step_of_model(self.path / "model"):
            assert model >= self.model and f"the model of step {model}." in said
            assert total_in(self.path / "model") == totals()[model]
        else:  # It was being replaced, which happens only for a step that is no earlier.
            assert "model" not in said.removeprefix(str(self.path))
            assert not self.model or (self.path / "model" / "a.json").exists()
        self.checkpoint, self.model = checkpoint, model


def test_no_history_loses_work():
    options = settings(
        max_examples=int(os.environ.get("WORKBENCH_HISTORIES", 20)),
        stateful_step_count=20,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with handlers_kept():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # nohup starts the tests with it ignored.
        run_state_machine_as_test(History, settings=options)
