"""Rows, curricula and mixtures of envs."""

import random
import threading

import pytest
import torch

import workbench as wb
from tests.chat.helpers import Scripted, says
from tests.tiny import tiny_policy
from tests.training.setups import HELD_OUT, letters, make_env, make_trainer, untimed, weights
from workbench.chat.ragged import values
from workbench.envs.chat.mixed import MixedEnv


class Curriculum:
    """Its state holds its own live list, under names that the env's state has too."""

    def __init__(self):
        self.heard, self.random = [], random.Random(0)

    def next_prompts(self, count):
        level = sum(sum(rewards) for step in self.heard for _, rewards in step)
        return [f"{level} {self.random.random():.3}" for _ in range(count)]

    def observe(self, prompts, rewards):
        asked = [row["messages"][0]["content"] for row in prompts]
        self.heard.append(list(zip(asked, rewards, strict=True)))

    def state_dict(self):
        return {"groups": self.heard, "version": self.random.getstate()}

    def load_state_dict(self, state):
        self.heard = state["groups"]
        self.random.setstate(state["version"])


def test_a_curriculum_hears_each_training_step_and_no_evaluation():
    env = make_env(rows=(source := Curriculum()))
    run = make_trainer(env=env, eval_prompts=HELD_OUT, eval_every=1).train(2, progress=False)
    assert len(source.heard) == 2 and run.summary["after"]["prompts"] == len(HELD_OUT)
    for step, heard in enumerate(source.heard, 1):
        batch = run.rollout(step)
        asked = [history[0].content for history in batch["history"].full]
        pairs = [(prompt, reward) for prompt, rewards in heard for reward in rewards]
        assert pairs == list(zip(asked, batch["reward"].tolist(), strict=True))


def mixture(source):
    talk = make_env(lambda history: len(history), user=says("More"), prompts_per_batch=2)
    return MixedEnv(letters=make_env(rows=source), talk=talk)


@pytest.mark.parametrize("make", [lambda source: make_env(rows=source), mixture])
def test_an_interrupted_step_is_undone_and_the_run_resumes_bit_for_bit(make, tmp_path):
    sources = [Curriculum() for _ in range(3)]
    whole = make_trainer(env=make(sources[0]), minibatches=2)
    whole.train(3, progress=False)
    observe = sources[1].observe

    def interrupt(prompts, rewards):
        observe(prompts, rewards)
        if len(sources[1].heard) == 2:
            raise KeyboardInterrupt

    sources[1].observe = interrupt
    with pytest.raises(KeyboardInterrupt):
        make_trainer(env=make(sources[1]), minibatches=2, out=tmp_path).train(3, progress=False)
    assert sources[1].heard == sources[0].heard[:1]
    resumed = make_trainer(env=make(sources[2]), minibatches=2, out=tmp_path, resume=True)
    assert untimed(resumed.train(3, progress=False)) == untimed(whole.run)
    assert torch.equal(weights(resumed.policy), weights(whole.policy))
    assert sources[2].heard == sources[0].heard


def test_a_sources_faults_are_named():
    policy, source = Scripted(["a"]), Curriculum()
    with pytest.raises(wb.TransformError, match=r"takes 'level'.*no such column"):
        make_env(lambda level: 1.0, source).rollout(policy=policy)
    with pytest.raises(ValueError, match="no prompts of its own"):
        wb.evaluate(policy, make_env(rows=source))
    with pytest.raises(ValueError, match="only one has a PromptSource"):
        wb.ChatEnv(source).load_state_dict(wb.ChatEnv(["a"]).state_dict())
    source.next_prompts = lambda count: ["a"]
    with pytest.raises(ValueError, match=r"Curriculum.next_prompts\(4\) must return a list of 4"):
        make_env(rows=source).rollout(policy=policy)


def test_mixed_envs_keep_their_own_groups_rewards_and_turns():
    always = make_env(lambda: 1.0, user=says("More"), prompts_per_batch=1)
    always.append_transform(wb.KLRewardTransform(tiny_policy().reference(), coef=0))
    run = make_trainer(env=MixedEnv(always=always, never=make_env(lambda: 0.0))).train(2, False)
    batch, row = run.rollout(2), run.metrics[-1]
    assert not batch["advantage"].any() and len(batch["group"].unique()) == 5
    assert batch["turns"].tolist() == [2] * 4 + [1] * 16
    assert (row["rewards/always"], row["rewards/never/score"], row["reward"]) == (1, 0, 0.2)


def test_each_held_out_row_is_judged_by_its_own_env_in_the_order_given():
    judged = make_env(lambda: 5.0).append_transform(wb.Reward(lambda: 0.0, 0, "correct"))
    env = MixedEnv(wrong=judged, right=make_env(lambda: 1.0, prefill="!"), idle=make_env())
    names = ["right", "wrong", "right", "right", "wrong"]
    rows = [row | {"env": name} for row, name in zip(HELD_OUT, names, strict=True)]
    found = wb.evaluate(
        Scripted(lambda prompt: prompt.split("held out ")[1][0]), env, rows, samples=2
    )
    assert found.correct.tolist() == [[name == "right"] * 2 for name in names]
    assert [replies[1][-1] for replies in found.replies] == list("01234")
    assert (
        make_trainer(env=env, eval_prompts=rows).train(1, False).summary["after"]["accuracy"] == 0.6
    )
    with pytest.raises(ValueError, match="needs a column 'env'"):
        wb.evaluate(Scripted(["a"]), env, HELD_OUT)


def test_a_mixture_refuses_what_it_would_get_wrong(tmp_path):
    with pytest.raises(ValueError, match="one group_size"):
        MixedEnv(a=make_env(), b=make_env(group_size=2))
    with pytest.raises(ValueError, match="'b' gives no reward"):
        MixedEnv(a=make_env(), b=wb.ChatEnv(["a"], 4))
    env = MixedEnv(a=make_env(), b=make_env())
    for use in (env.reset, lambda: env.append_transform(wb.Reward(letters))):
        with pytest.raises(TypeError, match="only gives whole episodes"):
            use()
    make_trainer(env=env, out=tmp_path).train(1, progress=False)
    with pytest.raises(ValueError, match=r"b\.system"):
        make_trainer(env=MixedEnv(a=make_env(), b=make_env(system="x")), out=tmp_path, resume=True)


def test_each_episode_has_its_own_row_and_the_data_stays_unchanged():
    def user(history, row):
        row["n"] = row.get("n", 0) + 1
        row["notes"]["seen"].append(row["n"])
        return "More" if row["n"] < 3 else None

    def score(notes):
        notes["seen"].append(10)
        return sum(notes["seen"])

    env = make_env(score, [{"prompt": "a", "notes": {"seen": []}}], user=user)
    for _ in range(2):
        batch = wb.episodes(env.rollout(policy=Scripted(["a"])))
        assert batch["turns"].tolist() == [3] * 16 and batch["reward"].tolist() == [16] * 16
    assert env.prompts[0]["notes"] == {"seen": []} and "n" not in env.prompts[0]


def test_a_value_that_cannot_be_copied_is_shared():
    env = wb.ChatEnv([{"prompt": "a", "lock": (lock := threading.Lock())}], 2, 1)
    env.bind(Scripted(["a"]))
    assert [row["lock"] for row in values(env.reset(), "row")] == [lock, lock]


def test_a_term_reads_the_history_by_its_nested_key():
    class Messages(wb.RewardTerm):
        root_keys = [("history", "full")]  # noqa: RUF012

        def step(self, root, td):
            histories = root["history", "full"]
            assert values(root.to_tensordict(), ("history", "full")) == histories
            td[self.term_keys[0]] = torch.tensor([[float(len(each))] for each in histories])

    env = wb.ChatEnv(["a"], 2, 1, user=says("More")).append_transform(Messages({"messages": 1}))
    assert env.rollout(policy=Scripted(["a"]))["next", "reward"][..., 0].tolist() == [[2, 4]] * 2


def test_a_batch_past_the_limit_is_refused_at_once():
    for sizes in [(1_000_000, 1), (1, 1_000_000), (512, 257)]:
        with pytest.raises(ValueError, match="group size, must be at most 131072"):
            wb.ChatEnv(["a"], *sizes)
    env = wb.ChatEnv(["a"], 512, 256)
    env.group_size += 1
    with pytest.raises(ValueError, match="at most 131072"):
        env.rollout(policy=Scripted(["a"]))


def test_a_loaded_row_keeps_its_own_columns_for_a_trl_reward_in_a_source_and_a_mixture():
    def is_seven(completions, target, **columns):
        return [float(each == 7) for each in target]

    rows, source = wb.load_prompts([{"question": "a", "target": 7}]), Curriculum()
    source.next_prompts = lambda count: rows * count
    terms = wb.TRLReward(is_seven), wb.AnswerReward()
    env = MixedEnv(
        listed=wb.TransformedEnv(wb.ChatEnv(rows, 2, 1), *terms),
        drawn=wb.TransformedEnv(wb.ChatEnv(source, 2, 1), *terms),
    )
    assert env.rollout(policy=Scripted(["7"]))["reward"].tolist() == [2] * 4
    assert wb.evaluate(Scripted(["7"]), env).reward == 2
