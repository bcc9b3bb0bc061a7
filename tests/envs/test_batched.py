import _thread
import asyncio
import multiprocessing
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.envs.helpers import Counter, Rows, Words, constant, flat
from workbench.envs.channel import Channel
from workbench.envs.workers import WorkerError


def in_a_cell():
    """Like a notebook's class, this one cannot be imported by name."""

    class Puppet(wb.EnvBase):
        action_spec = wb.Bounded(0, 1, 1)

        def __init__(self, end):
            self.end = end

        def _observe(self):
            image = torch.rand(40, 40, generator=self.generator)
            return {"count": torch.tensor(self.count), "image": image, "text": "a" * self.count}

        def _reset(self, td):
            self.count = 0
            return self._observe()

        def _step(self, td):
            order = td["action"].item()
            if order == -1:
                raise ValueError("as ordered")
            if order == -3:
                os._exit(3)
            while order == -2 and not os.path.exists(td["gate"]):
                time.sleep(0.01)
            self.count += 1
            return self._observe() | {"reward": order, "done": self.count == self.end}

    return [
        lambda: Puppet(2).append_transform(wb.StepCounter()),
        lambda: Puppet(3).append_transform(wb.StepCounter()),
    ]


@pytest.fixture(scope="module")
def parallel():
    with wb.ParallelEnv(2, in_a_cell()) as env:
        yield env
    assert not any(process.is_alive() for process in env._workers.processes)


def order(env, *actions, **more):
    return env.step(env.reset().update({"action": torch.tensor(actions)[:, None], **more}))


def test_serial_rows_reset_on_their_own():
    env = wb.SerialEnv(2, [lambda: Counter(2), lambda: Counter(3)])
    assert flat(env.rollout(4, None, False)["observation"]) == [[0, 1, 0, 1], [0, 1, 2, 0]]


def test_batches_nest():
    env = wb.SerialEnv(2, [lambda: Counter([1, 2]), lambda: Counter([3, 9])])
    out = env.rollout(4, None, False)
    assert flat(out["observation"]) == [[[0] * 4, [0, 1, 0, 1]], [[0, 1, 2, 0], [0, 1, 2, 3]]]


def test_a_partial_reset_leaves_the_other_rows_text():
    env = wb.SerialEnv(2, Words)
    wb.check_env_specs(env)
    env.rollout(2, lambda td: td.set("action", torch.tensor([0, 1])))
    assert env.reset(TensorDict({"_reset": torch.tensor([True, False])}, [2]))["text"] == ["", "bb"]


def test_parallel_equals_serial_inside_a_running_loop(parallel):
    async def cell():
        return parallel.rollout(7, None, False, seed=5)

    ours, twin = asyncio.run(cell()), wb.SerialEnv(2, in_a_cell()).rollout(7, None, False, seed=5)
    assert ours["text"] == twin["text"] and ours["text"][1][:4] == ["", "a", "aa", ""]
    for key in twin.keys(True, True):
        assert ours[key].equal(twin[key]), key
    assert not ours["image"][0, 0].equal(ours["image"][1, 0])


def test_a_workers_error_comes_with_its_traceback_and_the_worker_lives_on(parallel):
    with pytest.raises(WorkerError, match=r"(?s)Worker 1 raised.*_step.*as ordered"):
        order(parallel, 0.0, -1.0)
    assert flat(order(parallel, 0.5, 1.0)["next", "reward"]) == [0.5, 1.0]


def test_idle_is_not_hung(parallel):
    td = parallel.reset()
    time.sleep(1.2)  # Longer than the wait between checks on the workers, the only timeout.
    assert parallel.step(constant(1)(td))["next", "count"].tolist() == [1, 1]


def test_after_an_interrupt_a_call_gets_its_own_results(parallel, tmp_path):
    gate = tmp_path / "gate"
    td = parallel.reset().update({"action": torch.tensor([[-2.0], [0.0]]), "gate": str(gate)})

    def interrupt():
        while parallel._workers._owing != {0} or parallel._workers._mid_message:
            time.sleep(0.01)
        time.sleep(0.1)
        _thread.interrupt_main()

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt, daemon=True).start()
        parallel.step(td)
    gate.touch()
    assert parallel.reset()["count"].tolist() == [0, 0]
    assert flat(order(parallel, 0.25, 0.5)["next", "reward"]) == [0.25, 0.5]


@pytest.mark.parametrize("method", ["send_bytes", "recv_bytes"])
def test_an_interrupt_in_mid_message_loses_nothing(parallel, monkeypatch, method):
    connection = parallel._workers._channels[0].connection
    real = getattr(connection, method)

    def interrupted(*args):
        result = real(*args)
        monkeypatch.undo()
        _thread.interrupt_main()
        return result

    monkeypatch.setattr(connection, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        parallel.rollout(3, None, False)
    assert flat(order(parallel, 0.25, 0.5)["next", "reward"]) == [0.25, 0.5]


def test_a_death_is_reported_while_another_worker_is_busy(tmp_path):
    before = set(multiprocessing.active_children())
    env = wb.ParallelEnv(2, in_a_cell())
    with pytest.raises(WorkerError, match="Worker 1 died with exit code 3"):
        order(env, -2.0, -3.0, gate=str(tmp_path / "never"))
    env.close()
    env.close()
    assert set(multiprocessing.active_children()) == before
    with pytest.raises(WorkerError, match="closed"):
        env.reset()


def test_a_script_needs_no_main_guard_and_no_close(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, workbench as wb\n"
        "class Big(wb.EnvBase):\n"
        "    def _reset(self, td): return {'x': torch.ones(5000)}\n"
        "env = wb.ParallelEnv(1, Big)\n"
        "print(env.reset()['x'].sum().item())\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "5000.0\n", "")


def test_a_channel_carries_any_tensor_and_shares_nothing():
    ends = [Channel(end) for end in multiprocessing.Pipe()]
    tensors = [
        torch.rand(size).mul(9).to(dtype).t()
        for size in [(), (0, 2), (3, 2), (90, 70), (300, 200)]
        for dtype in (torch.float32, torch.bfloat16, torch.bool, torch.int64)
    ]
    got = [ends[1].unpack(ends[0].pack(TensorDict(x=tensor))) for tensor in tensors]
    for tensor, td in zip(tensors, got, strict=True):
        torch.testing.assert_close(td["x"], tensor, rtol=0, atol=0)
    for end in ends:
        end.close()


def test_bad_makers_are_named():
    env, lock = Counter(), threading.Lock()
    for call, message in [
        (lambda: wb.SerialEnv(0, Counter), "at least 1"),
        (lambda: wb.SerialEnv(2, env), "function that makes an env"),
        (lambda: wb.SerialEnv(2, lambda: env), "same env twice"),
        (lambda: wb.SerialEnv(2, lambda: None), "must return an env"),
        (lambda: wb.SerialEnv(2, [Counter, Words]), "must be alike"),
        (lambda: wb.SerialEnv(2, lambda: Rows([1])), "own batch size"),
        (lambda: wb.ParallelEnv(2, lambda: lock), "cannot be sent"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
