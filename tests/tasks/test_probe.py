import random

import numpy as np
import pytest
import torch

import workbench as wb
from tests.tasks.scripted import Scripted
from tests.tiny import tiny_policy, tiny_tokenizer
from workbench._base.random_state import global_states
from workbench.chat.sources import PromptList

ROWS = [{"prompt": f"Is <b>{a}</b> or 2 larger?", "answer": str(a)} for a in (7, 7, 8, 9)]


def contains(response, answer):
    return float(answer in response)


def env_with(*terms, rows=ROWS, **options):
    return wb.TransformedEnv(wb.ChatEnv(rows, **options), *terms)


def test_a_lax_reward_is_shown_to_pay_for_lazy_replies_and_the_built_in_one_is_not():
    stopped = wb.Reward(lambda stop_reason: float(stop_reason == "stop"), 0.25, "stopped")
    probe = wb.probe_reward(env_with(wb.Reward(contains), stopped))
    assert probe.rewards == {
        "the gold answer": 1.25,
        "empty": 0.25,
        "the question repeated": 1.25,
        "every option listed": 1.25,
        "the commonest answer": 0.75,
        "cut off": 0,
        "very long": 0.25,
    }
    assert probe.terms["empty"] == {"contains": 0, "stopped": 1}
    assert repr(probe).count("no less than the gold") == 2
    assert "&lt;b&gt;" in probe._repr_html_() and "<b>" not in probe._repr_html_()
    sound = wb.probe_reward(env_with(wb.AnswerReward()))
    assert list(sound.rewards.values()) == [1, 0, 0, 0, 0.5, 0, 0]


def test_the_env_and_the_global_generators_are_left_as_they_were():
    noisy = wb.Reward(lambda: random.random() + np.random.rand() + torch.rand(()))
    env, policy = env_with(noisy, prompts_per_batch=1, max_total_tokens=200), Scripted("7")
    env.rollout(policy=policy)
    before = env.state_dict(), global_states()
    wb.probe_reward(env)
    assert (env.state_dict(), global_states()) == before
    assert env.max_total_tokens == 200
    assert "<|im_start|>" in env.reset()["text", "prompt"][0]


def test_a_form_and_replies_of_one_s_own_can_be_given():
    own = {"twice": lambda row: f"<answer>{row['answer']}</answer>" * 2}
    env = env_with(wb.ShapedCorrectnessReward())
    probe = wb.probe_reward(env, form="<answer>{}</answer>", replies=own)
    assert (probe.rewards["the gold answer"], probe.rewards["twice"]) == pytest.approx((1.1, 1))
    with pytest.raises(ValueError, match="where the answer goes"):
        wb.probe_reward(env, form="<answer>")
    with pytest.raises(ValueError, match="with a reward"):
        wb.probe_reward(wb.ChatEnv(ROWS))


def test_tokens_are_counted_by_a_policy_or_a_tokenizer_and_a_kl_term_is_left_out():
    policy = tiny_policy()
    length = wb.Reward(lambda response_tokens: response_tokens)
    env = env_with(length, wb.KLRewardTransform(policy.reference()))
    for source in (policy, tiny_tokenizer(), None):
        assert wb.probe_reward(env, source).terms["the gold answer"] == {"score": 2}


def test_tools_turns_plain_text_and_rows_with_no_answer_work():
    talk = env_with(wb.AnswerReward(), tools=[wb.calculator], user=lambda h: "Sure?", max_turns=2)
    assert wb.probe_reward(talk).rewards["the gold answer"] == 1
    probe = wb.probe_reward(
        env_with(wb.Reward(lambda response: len(response)), rows=[{"text": "Hi"}])
    )
    assert list(probe.rewards.items())[:2] == [("empty", 0), ("the question repeated", 2)]


def test_a_source_gives_the_rows_and_is_put_back_and_a_mixture_is_refused():
    source = PromptList(ROWS)
    env = env_with(wb.AnswerReward(), rows=source)
    assert list(wb.probe_reward(env).rewards.values()) == [1, 0, 0, 0, 0.5, 0, 0]
    assert source.position == 0
    with pytest.raises(ValueError, match="probe each of its envs"):
        wb.probe_reward(wb.MixedEnv(a=env, b=env_with(wb.AnswerReward())))
