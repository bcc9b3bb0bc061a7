import atexit
import sys
import time

import pytest
import torch
from torch import nn

import workbench as wb
from tests.envs.helpers import Counter, Rows, Words, constant, flat
from tests.tiny import tiny_policy

IDS = ("collector", "traj_ids")


class Bias(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.inner = nn.Parameter(torch.zeros(1)), nn.Dropout(1.0)
        self.inner.extra = 0.0  # Like an epsilon, this is in no state_dict.

    def forward(self, td):
        return td.set(
            "action", td["observation"] * 0 + self.bias + self.inner(torch.tensor(self.inner.extra))
        )


def test_episodes_go_on_across_batches_of_frames():
    batches = list(wb.Collector(Counter([2, 5]), Bias(), frames_per_batch=6, total_frames=10))
    assert [flat(batch["observation"]) for batch in batches] == [
        [[0, 1, 0], [0, 1, 2]],
        [[1, 0, 1], [3, 4, 0]],
    ]
    assert torch.cat([batch[IDS] for batch in batches], 1).tolist() == [
        [0, 0, 2, 2, 3, 3],
        [1, 1, 1, 1, 1, 4],
    ]
    assert not batches[0]["action"].requires_grad


def test_frames_equal_a_rollout():
    collector = wb.Collector(lambda: wb.GymEnv("CartPole-v1"), frames_per_batch=30, seed=2)
    collected = torch.cat([collector.collect() for _ in range(3)]).exclude("collector")
    assert (collected == wb.GymEnv("CartPole-v1").rollout(90, None, False, seed=2)).all()


def test_batches_of_episodes_are_whole_and_lose_none():
    collector = wb.Collector(Counter([2, 5]), episodes_per_batch=2)
    first, second = collector.collect(), collector.collect()
    assert flat(first["observation"]) == [0, 1, 0, 1] and first[IDS].tolist() == [0, 0, 2, 2]
    assert flat(second["observation"]) == [0, 1, 2, 3, 4, 0, 1]
    assert second[IDS].tolist() == [1] * 5 + [3] * 2


def test_text_and_unlocked_envs_give_whole_episodes():
    batch = wb.Collector(wb.SerialEnv(2, Words), episodes_per_batch=3).collect()
    assert list(map(len, batch["text"])) == [0, 1, 2] * 3
    batch = wb.Collector(Rows([2, 1]), episodes_per_batch=3).collect()
    assert batch["said"] == ["row 0", "row 0.", "row 1", "row 0", "row 0."]
    assert batch[IDS].tolist() == [0, 0, 1, 2, 2]


def test_a_buffer_gets_each_rows_steps_in_order():
    buffer = wb.ReplayBuffer(storage=wb.LazyTensorStorage(20))
    wb.Collector(Counter([2, 5]), frames_per_batch=6, buffer=buffer).collect()
    assert flat(buffer[:6]["observation"]) == [0, 1, 0, 0, 1, 2]


def test_the_policy_and_the_batch_get_their_devices():
    seen = []
    on_meta = wb.Collector(
        Counter(),
        lambda td: seen.append(td["observation"].device.type) or 1 / 0,
        frames_per_batch=2,
        device="meta",
    )
    with pytest.raises(ZeroDivisionError):  # A meta tensor could not be brought back.
        on_meta.collect()
    assert seen == ["meta"]
    batch = wb.Collector(
        Counter(), Bias(), frames_per_batch=2, device="cpu", storing_device="meta"
    ).collect()
    assert batch["action"].is_meta and batch["next", "observation"].is_meta


def test_after_an_interrupt_new_episodes_start():
    def policy(td):
        if td["observation"] == 3 and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt
        return constant(0)(td)

    stopped, collector = [], wb.Collector(Counter(), policy, frames_per_batch=2)
    collector.collect()
    with pytest.raises(KeyboardInterrupt):
        collector.collect()
    batch = collector.collect()
    assert flat(batch["observation"]) == [0, 1] and batch[IDS].tolist() == [1, 1]


def test_an_evaluation_on_the_same_env_starts_new_episodes():
    base = Counter()
    base.prompts = ["This does not make it a ChatEnv."]
    collector = wb.Collector(base.append_transform(wb.StepCounter()), frames_per_batch=2)
    collector.collect()
    base.rollout(7)
    batch = collector.collect()
    assert flat(batch["observation"]) == [0, 1] and flat(batch["next", "observation"]) == [1, 2]
    assert batch[IDS].tolist() == [1, 1]


def test_workers_act_with_the_policy_as_it_was_last_sent():
    policy = Bias()
    with wb.Collector(lambda: Counter(2), policy, frames_per_batch=6, workers=2) as collector:
        policy.bias.data.fill_(0.5)
        policy.eval().inner.extra = 0.25
        batch = collector.collect()
        assert batch[IDS].tolist() == [[0, 0, 2], [1, 1, 3]] and batch["action"].eq(0).all()
        collector.update_policy()
        assert collector.collect()["action"].eq(0.75).all()
        collector.update_policy(lambda td: td.set("action", torch.rand(1)))
        first, second = collector.collect()["action"]
        assert not first.equal(second)
        # The code arrives however long Python would take to shut down.
        collector.update_policy(lambda td: atexit.register(time.sleep, 60) and sys.exit(3))
        with pytest.raises(RuntimeError, match="died with exit code 3"):
            collector.collect()


@pytest.mark.parametrize("workers", [0, 2])
def test_a_chat_env_gives_episodes_in_groups(workers):
    def make():
        return wb.ChatEnv(["Hi"], 2, 1).append_transform(wb.Reward(lambda prompt: len(prompt)))

    policy, kept = tiny_policy(), []
    with wb.Collector(make, policy, workers=workers) as collector:
        for policy.version in range(2):
            collector.update_policy()
            kept.append(collector.collect())
    both, n = torch.cat(kept), max(workers, 1)
    assert both["reward"].tolist() == [2] * 4 * n
    assert both["group"].tolist() == [group for group in range(2 * n) for _ in range(2)]
    assert both["policy_version"].tolist() == [0] * 2 * n + [1] * 2 * n
    assert len({tuple(row.tolist()) for row in both["tokens", "full"]}) == 4 * n


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either frames_per_batch or episodes_per_batch"),
        ({"frames_per_batch": 2, "episodes_per_batch": 2}, "either"),
        ({"frames_per_batch": 3}, "multiple of 2"),
        ({"frames_per_batch": 0}, "at least 1"),
        ({"frames_per_batch": 2, "workers": 2}, "function that makes an env"),
        ({"frames_per_batch": 2, "buffer": 5}, "extend"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.Collector(Counter([2, 2]), **options)
