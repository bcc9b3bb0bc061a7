import pytest
import torch
from tensordict import TensorDict

import workbench as wb
from tests.envs.helpers import Counter, Rows, Words, constant, flat


def run(*transforms, end=3, steps=5):
    env = wb.TransformedEnv(Counter(end), *transforms)
    return env.rollout(steps, constant(1), False)


def test_the_step_counter_truncates_and_starts_again():
    out = run(wb.StepCounter(2))
    assert flat(out["step_count"]) == [0, 1, 0, 1, 0]
    assert flat(out["next", "truncated"]) == flat(out["next", "done"]) == [0, 1, 0, 1, 0]
    assert not out["next", "terminated"].any()


def test_counters_follow_rows_that_leave_the_batch():
    out = wb.TransformedEnv(Rows([1, 5]), wb.StepCounter(3), wb.RewardSum()).rollout()[:, -1]
    assert flat(out["next", "step_count"]) == flat(out["next", "episode_reward"]) == [1, 3]
    assert flat(out["next", "truncated"]) == [False, True]


def test_rewards_are_scaled_and_summed_in_the_order_given():
    scaled = run(wb.RewardScaling(loc=1, scale=2), wb.RewardSum())["next"]
    assert flat(scaled["reward"]) == [3] * 5 and flat(scaled["episode_reward"]) == [3, 6, 9, 3, 6]
    raw = run(wb.RewardSum(), wb.RewardScaling(scale=2))["next"]
    assert flat(raw["episode_reward"]) == [1, 2, 3, 1, 2]


def test_a_fixed_norm_goes_both_ways():
    env = Counter().append_transform(wb.ObservationNorm(loc=1, scale=2))
    assert env.reset()["observation"] == -0.5
    assert env.reset(TensorDict(observation=torch.tensor([2.0])))["observation"] == 2
    assert env.base_env.count == 5


def test_running_statistics_count_each_observation_once():
    norm = wb.ObservationNorm()
    run(norm, end=[2, 9], steps=3)
    seen = torch.tensor([0, 1, 2, 0, 1] + [0, 1, 2, 3]).double()  # noqa: RUF005
    assert norm.loc.item() == pytest.approx(seen.mean().item())
    assert norm.scale.item() == pytest.approx(seen.std(correction=0).item())
    norm.frozen = True
    torch.testing.assert_close(
        run(norm)["observation"][2, 0].double(), (2 - seen.mean()) / seen.std(correction=0)
    )


def test_frames_never_reach_into_the_last_episode():
    out = run(wb.CatFrames(3), wb.ObservationNorm(scale=0.5))
    expected = [[0, 0, 0], [0, 0, 2], [0, 2, 4], [0, 0, 0], [0, 0, 2]]
    assert out["observation"].tolist() == expected


def test_renaming_goes_both_ways_and_keeps_counters_working():
    rename = wb.RenameTransform(["observation", "step_count"], [("state", "x"), "t"])
    env = wb.TransformedEnv(Counter(), wb.StepCounter(), rename)
    out = env.rollout(2, start=env.reset(TensorDict({("state", "x"): torch.tensor([4.0])})))
    assert flat(out["next", "state", "x"]) == [5, 6] and flat(out["next", "t"]) == [1, 2]
    assert "observation" not in out and "observation" not in out["next"]


def test_actions_are_mapped_onto_the_envs_bounds():
    env = Counter().append_transform(wb.ActionScaling(0, 10))
    paid = [env.rollout(1, constant(a))["next", "reward"].item() for a in (0, 7.5, 10, 99)]
    assert paid == [-1, 0.5, 1, 1]


def test_a_function_may_be_async_and_take_text():
    async def measure(text):
        return torch.tensor([len(text)]), text.upper()

    env = Words().append_transform(wb.FunctionTransform(measure, "text", ["size", "loud"]))
    wb.check_env_specs(env)
    out = env.rollout(policy=lambda td: td.set("action", torch.tensor(0)))
    assert flat(out["size"]) == [0, 1, 2] and out["next", "loud"] == ["A", "AA", "AAA"]


@pytest.mark.parametrize("num_envs", [None, 2])
def test_specs_follow_the_transforms(num_envs):
    env = wb.TransformedEnv(
        wb.GymEnv("Pendulum-v1", num_envs=num_envs),
        wb.StepCounter(7),
        wb.RewardSum(),
        wb.ObservationNorm(loc=1, scale=[1, 2, 4]),
        wb.CatFrames(2),
        wb.FunctionTransform(lambda x: x[..., :2].double(), out_keys="head"),
        wb.RenameTransform("observation", ("in", "frames")),
        wb.ActionScaling(),
    )
    wb.check_env_specs(env, seed=0)
    assert env.observation_spec["in", "frames"].high.tolist() == [0, 0, 1.75] * 2
    assert (env.action_spec.low, env.action_spec.high) == (-1, 1)
    assert list(env.base_env.observation_spec) == ["observation"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.StepCounter(0), "at least 1"),
        (lambda: wb.ObservationNorm(scale=0), "scale positive"),
        (lambda: run(wb.ObservationNorm([0.0, 1.0])), r"loc has shape \[2\]"),
        (lambda: Words().append_transform(wb.ObservationNorm(key="text")).reset(), "not a tensor"),
        (lambda: Words().append_transform(wb.CatFrames(2, key="text")).reset(), "not a tensor"),
        (lambda: wb.CatFrames(2, dim=0), "negative"),
        (lambda: run(wb.CatFrames(2, dim=-2), end=[2, 2]), "no dim -2"),
        (lambda: run(wb.ObservationNorm(key="obs")), "'obs' is not there"),
        (lambda: run(wb.RenameTransform("obs", "x")), "'obs' is not there"),
        (lambda: run(wb.StepCounter(), wb.RenameTransform("observation", "step_count")), "lost"),
        (lambda: wb.RenameTransform("done", "over"), "cannot be renamed"),
        (lambda: Words().append_transform(wb.ActionScaling()), "finite bounds"),
        (lambda: run(wb.FunctionTransform(lambda x: None)), "must return a value"),
        (
            lambda: Counter().append_transform(wb.StepCounter()).step(constant(0)(TensorDict())),
            "no 'step_count'",
        ),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((ValueError, wb.TransformError), match=message):
        call()


def test_a_function_that_returns_a_dict_gets_a_composite_spec():
    env = Counter([2, 3]).append_transform(wb.FunctionTransform(lambda x: {"big": x > 1, "x": x}))
    wb.check_env_specs(env)
    assert env.observation_spec["observation", "big"].dtype == torch.bool
