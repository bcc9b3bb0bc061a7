"""Chat episodes through a buffer and a save file, and into the loss."""

import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.buffers.helpers import column, filled
from tests.tiny import tiny_policy


@pytest.fixture(scope="module")
def policy():
    return tiny_policy()


@pytest.fixture(scope="module")
def rollout(policy):
    prompts = [{"prompt": "a" * n, "answer": str(n), "tags": {"n": [n]}} for n in (1, 9, 30)]
    env = wb.ChatEnv(prompts, group_size=2, prompts_per_batch=3)
    return env.append_transform(wb.Reward(lambda response: len(response))).rollout(policy=policy)


def assert_same(got, expected):
    assert type(got["history"]) is wb.ChatHistory
    assert got["history"].prompt is None
    assert list(got["history"].full) == list(expected["history"].full)
    assert set(got.keys()) == set(expected.keys())
    for key in ("response", "row", ("text", "full")):
        assert list(got[key]) == list(expected[key])
    for key in ("tokens", "masks", "log_probs", "offsets"):
        torch.testing.assert_close(list(got[key, "full"]), list(expected[key, "full"]))
    for key in ("reward", "group", "policy_version", "truncated", "turns"):
        assert torch.equal(got[key], expected[key])


@pytest.mark.parametrize("storage", [wb.RaggedTokenStorage, wb.ListStorage])
def test_episodes_come_back_as_they_went_in(storage, rollout, tmp_path):
    episodes = wb.episodes(rollout)
    buffer = filled(0, 8, storage, wb.GroupSampler())
    buffer.extend(episodes[:5])
    buffer.add(episodes[5])
    buffer.save(tmp_path)
    assert_same(buffer[:], episodes)
    assert_same(filled(0, 8, storage).load(tmp_path)[:], episodes)
    batch, info = buffer.sample(return_info=True)
    assert_same(batch, episodes[info["index"]])


def test_a_rollout_must_be_turned_into_episodes_first(rollout):
    with pytest.raises(ValueError, match=r"wb\.episodes\(rollout\)"):
        filled(0, storage=wb.RaggedTokenStorage).extend(rollout)


def test_a_sample_gives_the_loss_of_the_episodes(policy, rollout):
    episodes = wb.episodes(rollout).set("advantage", torch.linspace(-1, 2, 6))
    buffer = filled(0, 6, wb.RaggedTokenStorage, wb.GroupSampler(max_age=0), batch_size=None)
    buffer.extend(episodes)
    loss = wb.GRPOLoss(policy)
    expected = loss(episodes)
    assert expected != 0
    torch.testing.assert_close(loss(buffer.sample()), expected)


def test_a_saved_history_keeps_its_tools_calls_and_written_text(tmp_path):
    call = wb.ToolCall("add", {"x": [1]}, id="c1")
    reply = wb.Message("assistant", "", "hmm", (call,), written="<think>hmm</think> as written")
    history = wb.History([wb.Message("user", "Hi"), reply], tools=[{"name": "add"}])
    buffer = filled(0)
    buffer.extend(TensorDict(chat=column([history]), batch_size=[1]))
    buffer.save(tmp_path)
    loaded = filled(0).load(tmp_path)[0]["chat"]
    assert (loaded, loaded[1].text) == (history, reply.written)
