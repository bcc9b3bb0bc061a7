import asyncio
import functools
import math

import numpy as np
import pytest
import torch

import workbench as wb
from tests.envs.helpers import Counter
from tests.tiny import tiny_policy
from workbench.chat.rollouts import episodes

ROWS = [{"prompt": f"Question {i}", "answer": str(i), "level": i} for i in range(4)]
NAN = math.nan


@pytest.fixture(scope="module")
def policy():
    return tiny_policy(max_new_tokens=2)


def make(*transforms, rows=ROWS, **options):
    env = wb.ChatEnv(rows, group_size=1, prompts_per_batch=len(rows), shuffle=False, **options)
    return wb.TransformedEnv(env, *transforms)


def by_level(*scores, **options):
    return wb.Reward(lambda level: scores[level], **options)


def same(tensor, expected):
    torch.testing.assert_close(tensor.flatten(), torch.tensor(expected).float(), equal_nan=True)


def test_arguments_come_by_name(policy):
    seen = []

    def note(response, prompt, answer, level, history, stop_reason, response_tokens, other=5):
        seen.append((response, prompt, answer, level, len(history), response_tokens, other))
        assert stop_reason in ("stop", "length")
        return level

    done = episodes(make(wb.Reward(note, weight=2)).rollout(policy=policy))
    sampled = [int(mask.sum()) for mask in done["masks", "full"]]
    assert seen == [
        (done["response"][i], f"Question {i}", str(i), i, 2, sampled[i], 5) for i in range(4)
    ]
    same(done["reward"], [0, 2, 4, 6])
    same(done["rewards", "note"], [0, 1, 2, 3])


def test_kwargs_gets_everything_and_text_rows_give_their_text(policy):
    seen = {}
    env = make(wb.Reward(lambda **all_: seen.update(all_)), rows=[{"text": "Once", "level": 3}])
    env.rollout(policy=policy)
    assert (seen["prompt"], seen["level"]) == ("Once", 3)
    assert {"response", "history", "stop_reason", "response_tokens"} <= set(seen)


def test_only_rows_that_just_ended_are_scored(policy):
    def user(history, row):
        return "Go on" if len(history) // 2 <= row["level"] % 2 else None

    calls = []

    def turns(prompt, history):
        calls.append(prompt)
        return len(history) // 2

    out = make(wb.Reward(turns), user=user).rollout(policy=policy)
    assert calls == ["Question 0", "Question 2", "Question 1", "Question 3"]
    same(out["next", "reward"], [1, 0, NAN, 2, 1, 0, NAN, 2])


def test_not_scored_is_not_zero(policy):
    done = episodes(make(by_level(1, None, 0, 1)).rollout(policy=policy))
    same(done["reward"], [1, NAN, 0, 1])


def test_numbers_of_any_kind_count(policy):
    reward = by_level(True, np.float64(0.5), torch.tensor([2]), np.bool_(False))
    same(make(reward).rollout(policy=policy)["next", "reward"], [1, 0.5, 2, 0])


def test_a_logged_only_score_changes_nothing_and_names_never_collide(policy):
    env = make(by_level(1, 2, None, None), by_level(NAN, math.inf, 7, None, weight=0))
    out = env.rollout(policy=policy)["next"]
    same(out["reward"], [1, 2, NAN, NAN])
    same(out["rewards", "score"], [1, 2, NAN, NAN])
    same(out["rewards", "score_2"], [NAN, math.inf, 7, NAN])


@pytest.mark.parametrize("bad", [NAN, math.inf, -math.inf, 1e300, "1", [1.0], {"a": 1}, np.ones(2)])
def test_a_bad_score_names_the_function_and_the_row(policy, bad):
    with pytest.raises(wb.TransformError, match=r"judge returned .* row 2 .*Question 2"):
        make(by_level(0, 0, bad, 0, name="judge")).rollout(policy=policy)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_raises_keeps_its_traceback(policy, is_async):
    def ratio(level):
        return 1 / (level - 1)

    async def later(level):
        return ratio(level)

    with pytest.raises(wb.TransformError, match=r"ZeroDivisionError.*row 1") as caught:
        make(wb.Reward(later if is_async else ratio)).rollout(policy=policy)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_async_rows_run_together_even_inside_a_running_loop(policy):
    barrier = asyncio.Barrier(4)

    async def judge(level):
        await asyncio.wait_for(barrier.wait(), 60)
        return level

    async def cell():
        env = make(wb.Reward(judge))
        return [env.rollout(policy=policy) for _ in range(2)]

    for out in asyncio.run(cell()):
        same(out["next", "reward"], [0, 1, 2, 3])


def test_the_batched_form_takes_and_gives_lists(policy):
    def model(level, scale):
        return torch.tensor(level) * scale

    out = make(wb.Reward(functools.partial(model, scale=3), batched=True)).rollout(policy=policy)
    same(out["next", "rewards", "model"], [0, 3, 6, 9])
    with pytest.raises(wb.TransformError, match="list of 4 scores"):
        make(wb.Reward(lambda level: [1.0], batched=True)).rollout(policy=policy)


def test_a_dict_gives_a_term_for_each_weight(policy):
    scores = [{"right": 1, "tidy": 1}, {"tidy": 1}, {"right": None}, None]
    out = make(by_level(*scores, weight={"right": 1, "tidy": 0.25})).rollout(policy=policy)["next"]
    same(out["reward"], [1.25, 0.25, NAN, NAN])
    same(out["rewards", "right"], [1, NAN, NAN, NAN])
    with pytest.raises(wb.TransformError, match="dict of the terms"):
        make(by_level(*scores, weight={"right": 1})).rollout(policy=policy)


@pytest.mark.parametrize(
    ("fn", "rows", "message"),
    [
        (lambda completion: 1, ROWS, r"takes 'completion', but row 0 .*'level'"),
        (lambda level: 1, [*ROWS, "Bare"], "takes 'level', but row 4"),
        (lambda answer: 1, ["Bare"], "takes 'answer'"),
    ],
)
def test_an_argument_that_the_rows_lack_is_refused_before_sampling(policy, fn, rows, message):
    with pytest.raises(ValueError, match=message):
        make(wb.Reward(fn), rows=rows).bind(policy)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="takes a function"):
        wb.Reward("answer")
    with pytest.raises(TypeError, match="by position only"):
        wb.Reward(len)
    with pytest.raises(ValueError, match="finite number, not nan"):
        wb.Reward(lambda: 1, weight=NAN)
    with pytest.raises(TypeError, match="RewardTerm"):
        Counter().append_transform(wb.Reward(lambda: 1)).rollout(1)
    with pytest.raises(TypeError, match=r"wb\.Reward\(fn\)"):
        make(lambda response: 1)
    with pytest.raises(ValueError, match=r"Append StepCounter\(2\) first"):
        make(wb.Reward(lambda: 1), wb.StepCounter(2))


def test_an_evaluation_env_has_the_same_scores_without_shaping(policy):
    env = make(by_level(1, 2, 3, 4), by_level(1, 1, 1, 1, name="short", shaping=True))
    held_out = env.with_prompts(ROWS[2:], group_size=2).without_shaping()
    same(held_out.rollout(policy=policy)["next", "reward"], [3, 3, 4, 4])
    same(env.rollout(policy=policy)["next", "reward"], [2, 3, 4, 5])


def test_attributes_are_the_base_envs(policy):
    env = make()
    env.group_size = 2
    assert env.base_env.group_size == 2 and len(env.rollout(policy=policy)) == 8
