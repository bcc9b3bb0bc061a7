"""Episodes as a type, and what they keep of each turn."""

import pickle
from math import nan
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.chat.helpers import Scripted, run
from workbench.chat.ragged import column
from workbench.chat.rollouts import TURN_KEYS, turn_rewards

STORED = Path(__file__).parents[1] / "runs" / "samples" / "format-1" / "run"
REWARDS = [[1.0, nan, 4.0], [0.5], [nan, nan]]


@pytest.fixture
def rollout():
    def user(history):
        return "More" if len(history) < 2 * int(history[0].content) else None

    rollout = run(Scripted(["x", "yy", "zzz"]), ["3", "1", "2"], user=user)
    rollout["next", "reward"] = wb.pad(list(map(torch.tensor, REWARDS))).values[..., None]
    return rollout


def assert_rewards(batch, wanted):
    torch.testing.assert_close(turn_rewards(batch), list(map(torch.tensor, wanted)), equal_nan=True)


def spans(episode):
    return list(zip(episode["turn_starts"].tolist(), episode["turn_ends"].tolist(), strict=True))


def test_each_turn_keeps_its_reward_and_its_tokens(rollout):
    batch = wb.episodes(rollout)
    assert_rewards(rollout, REWARDS)
    assert_rewards(batch[0], REWARDS[:1])
    torch.testing.assert_close(batch["reward"], torch.tensor([5, 0.5, nan]), equal_nan=True)
    for steps, episode in zip(rollout, batch, strict=True):
        said = [episode["tokens", "full"][start:end] for start, end in spans(episode)]
        torch.testing.assert_close(said, list(steps[steps["valid"]]["tokens", "response"]))


def test_adjacent_and_empty_turns_are_told_apart():
    lengths, mask = [4, 7, 8], torch.tensor([0, 0, 1, 1, 1, 1, 1, 0]).bool()
    steps = {
        "tokens": {"full": column((torch.arange(n) for n in lengths), (1, 3))},
        "masks": {"full": column((mask[:n] for n in lengths), (1, 3))},
        "response": column("abc", (1, 3)),
    }
    assert spans(wb.episodes(TensorDict(steps, [1, 3]))[0]) == [(2, 4), (4, 7), (8, 8)]


def test_episodes_stay_episodes(rollout, tmp_path):
    batch = wb.episodes(rollout)
    buffer = wb.ReplayBuffer(wb.RaggedTokenStorage(3))
    buffer.extend(batch)
    buffer.save(tmp_path)
    for same in (
        batch[torch.arange(3)],
        torch.cat([batch[:1], batch[1:]]),
        torch.stack(list(batch)),
        pickle.loads(pickle.dumps(batch)),
        buffer.load(tmp_path)[:],
    ):
        assert isinstance(same, wb.Episodes) and type(same) is TensorDict
        assert_rewards(same, REWARDS)
        assert list(map(spans, same)) == list(map(spans, batch))
    assert not isinstance(rollout, wb.Episodes) and not isinstance({"turns": 1}, wb.Episodes)


def test_stored_episodes_of_one_turn_gain_their_turns():
    batch = wb.Run.load(STORED).rollout(1)
    assert_rewards(batch, batch["reward"][:, None].tolist())
    for episode in batch:
        ((start, end),) = spans(episode)
        assert list(range(start, end)) == episode["masks", "full"].nonzero()[:, 0].tolist()


@pytest.mark.parametrize("storage", [wb.RaggedTokenStorage, wb.ListStorage])
@pytest.mark.parametrize("old_first", [True, False])
def test_episodes_with_and_without_turns_share_a_buffer(rollout, storage, old_first, tmp_path):
    new = wb.episodes(rollout)
    old = new.exclude(*TURN_KEYS)
    buffer = wb.ReplayBuffer(storage(6))
    buffer.extend(old if old_first else new)
    buffer.save(tmp_path)
    buffer.load(tmp_path).extend(new if old_first else list(old))
    first, second = buffer[:3], buffer[3:]
    assert_rewards(second if old_first else first, REWARDS)
    for summed in (old, first if old_first else second):
        assert_rewards(summed[1:2], REWARDS[1:2])
        with pytest.raises(ValueError, match="Episode 0 has 3 turns, but only the sum"):
            turn_rewards(summed)


def test_other_data_under_the_names_of_episodes_is_stored_as_it_is():
    data = {"turns": torch.ones(2, 3), "reward": torch.ones(2), "masks": {"full": torch.ones(2, 3)}}
    buffer = wb.ReplayBuffer(wb.LazyTensorStorage(2))
    buffer.extend(TensorDict(data, [2]))
    assert set(buffer[:].keys()) == set(data)
