"""Real signals to real processes: alone, under torchrun, and with Ray workers.

A process takes seconds to start, so each catches its exits and goes on to the next signal. Only the
last signal ends it. WORKBENCH_LAST_SIGNAL chooses that one.
"""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.tiny import tiny_policy
from tests.torchrun import torchrun
from tests.training.setups import letters, make_env, make_trainer, weights
from workbench._base.interrupts import handlers_kept
from workbench.distributed import ranks
from workbench.runs.folder import describe

STOPS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
LAST = signal.Signals[os.environ.get("WORKBENCH_LAST_SIGNAL", "SIGTERM")]
ROOT = Path(__file__).parents[2]


def signalling(folder, response):
    """``letters``, which first sends the signal that a file asks for. Minus a pid is its group."""
    if (order := folder / "order").exists():
        target, number, wait = json.loads(order.read_text())
        order.unlink()
        os.kill(target, number)
        deadline = time.monotonic() + 60
        while wait and not (folder / "stopped").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
    return letters(response)


def signalling_env(folder):
    return make_env(partial(signalling, folder))


def handlers():
    return [signal.getsignal(number) for number in STOPS]


def be_stopped(folder, way):
    """Each run gets its signal while step 2 is being sampled."""
    for number, usual in zip(
        STOPS, [signal.default_int_handler, *[signal.SIG_DFL] * 2], strict=True
    ):
        signal.signal(number, usual)  # A shell may start a job with some of them ignored.
    before, build = handlers(), partial(make_trainer, env=signalling_env(folder))
    if way == "ray":
        wb.start_ray(num_cpus=1, num_gpus=0, object_store_memory=100 << 20)
        workers = wb.RolloutWorkers(partial(signalling_env, folder), tiny_policy)

        def build(**options):
            policy = tiny_policy(max_new_tokens=4)
            return wb.AsyncGRPOTrainer(policy, workers, max_staleness=0, **options)

    def train(name, target, number):
        def order(run):
            if len(run.metrics) == 1:
                (folder / "stopped").unlink(missing_ok=True)
                (folder / "order").write_text(json.dumps([target, number, way != "torchrun"]))

        trainer = build(out=folder / name, callbacks=[order])
        try:
            trainer.train(500, progress=False)
        except (KeyboardInterrupt, SystemExit) as stop:
            found = [getattr(stop, "code", 130), len(trainer.run.metrics), handlers() == before]
            (folder / f"{name}-{ranks.rank()}.json").write_text(json.dumps(found))
            (folder / "stopped").touch()
            if name == "last":
                raise

    last_rank = ranks.on_each_rank(os.getpid)[-1]
    for number in STOPS:
        train(number.name, last_rank, number)
        if way == "ray":
            workers.ahead()
    train("last", os.getppid() if way == "torchrun" else -os.getpid(), LAST)


@pytest.mark.parametrize("way", ["alone", "torchrun", "ray"])
def test_every_signal_that_can_be_caught_keeps_the_last_whole_step(tmp_path, way):
    arguments = ["-m", "tests.runs.test_signals", tmp_path, way]
    if way == "torchrun":
        status, output = torchrun(2, *arguments)
        print(output)
        assert status != 0
    else:
        env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=env | {"PYTHONPATH": str(ROOT)},
            start_new_session=True,  # Its group is then its own, with only what it starts.
            capture_output=True,
            timeout=600,
        )
        # Python ends on Ctrl-C by that signal, which a shell shows as 130.
        assert process.returncode == (-LAST if LAST == signal.SIGINT else 128 + LAST), (
            process.stderr
        )

    for name, number in [*((number.name, number) for number in STOPS), ("last", LAST)]:
        found = [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}-*.json")]
        steps = found[0][1]
        assert found == [[128 + number, steps, True]] * (2 if way == "torchrun" else 1)
        # Ranks finish the step that they are in.
        assert 2 <= steps < 500 if way == "torchrun" else steps == 1
        assert describe(tmp_path / name).endswith(f"step {steps}, and the model of step {steps}.")


@pytest.mark.parametrize("number", STOPS)
def test_the_callers_own_handler_is_called_between_steps_and_stays(tmp_path, number):
    def own(*_):
        seen.append(len(trainer.run.metrics))

    trainer, whole, seen = make_trainer(out=tmp_path), make_trainer(), []
    trainer.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(number))
    previous = signal.signal(number, own)
    try:
        trainer.train(2, progress=False)
    finally:
        assert signal.signal(number, previous) is own
    whole.train(2, progress=False)
    assert seen == [1, 2] and torch.equal(weights(trainer.policy), weights(whole.policy))


@pytest.mark.parametrize("number", STOPS)
def test_a_signal_that_is_ignored_as_under_nohup_does_not_stop_the_run(tmp_path, number):
    trainer = make_trainer(out=tmp_path, callbacks=[lambda _: signal.raise_signal(number)])
    with handlers_kept():
        signal.signal(number, signal.SIG_IGN)
        trainer.train(2, progress=False)
        assert signal.getsignal(number) == signal.SIG_IGN
    assert len(trainer.run.metrics) == 2


if __name__ == "__main__":
    be_stopped(Path(sys.argv[1]), sys.argv[2])
