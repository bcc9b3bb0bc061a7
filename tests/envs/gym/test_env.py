import copy
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import workbench as wb
from tests.envs.helpers import flat


class Count(gym.Env):
    """Ends at `end`, and reuses its observation's memory."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, end=2):
        self.end, self.count, self.resets = end, np.zeros(1, np.float32), 0

    def reset(self, seed=None, options=None):
        self.count = np.zeros(1, np.float32)
        self.resets += 1
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 1, self.count[0] >= self.end, False, {"twice": 2 * self.count[0]}


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_it_gives_gymnasiums_own_trajectory(name):
    env = wb.GymEnv(name, max_episode_steps=15)
    wb.check_env_specs(env)
    out = env.rollout(60, break_when_any_done=False, seed=3)

    def plain(value):
        return value.tolist() if torch.is_tensor(value) else [v.item() for v in value.values()]

    theirs = gym.make(name, max_episode_steps=15)
    observation, _ = theirs.reset(seed=3)
    for step in out.unbind(0):
        assert plain(step["observation"]) == np.asarray(observation).tolist()
        action = step["action"].numpy() if step["action"].ndim else step["action"].item()
        observation, reward, terminated, truncated, _ = theirs.step(action)
        assert plain(step["next", "observation"]) == np.asarray(observation).tolist()
        assert step["next", "reward"].item() == np.float32(reward)
        assert step["next", "terminated"].item() == terminated
        assert step["next", "truncated"].item() == truncated
        if terminated or truncated:
            observation, _ = theirs.reset()
    assert out["next", "done"].sum() >= 4


@pytest.mark.parametrize("mode", AutoresetMode)
def test_no_step_crosses_an_autoreset(mode):
    vector = SyncVectorEnv([Count, lambda: Count(3)], autoreset_mode=mode, copy=False)
    out = wb.GymEnv(vector, info_keys=["twice"]).rollout(7, break_when_any_done=False)
    assert flat(out["observation"]) == [[0, 1, 0, 1, 0, 1, 0], [0, 1, 2, 0, 1, 2, 0]]
    assert out["next", "observation"].equal(out["observation"] + 1)
    assert out["next", "info", "twice"].equal(2 * out["next", "observation"])
    assert out["next", "reward"].eq(1).all()
    assert [env.resets for env in vector.envs] == [4, 3]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_transform_may_end_rows_that_gymnasium_did_not(mode):
    vector = SyncVectorEnv([Count, lambda: Count(9)], autoreset_mode=mode)
    out = wb.GymEnv(vector).append_transform(wb.StepCounter(4)).rollout(9, None, False)
    assert flat(out["observation"]) == [[0, 1] * 4 + [0], [0, 1, 2, 3] * 2 + [0]]


def test_a_vector_env_equals_a_serial_env():
    a = wb.GymEnv("CartPole-v1", num_envs=3)
    b = wb.SerialEnv(3, lambda: wb.GymEnv("CartPole-v1"))

    def policy(td):
        return td.set("action", (td["observation"][:, 0] > 0).long())

    assert (a.rollout(40, policy, False, seed=1) == b.rollout(40, policy, False, seed=1)).all()


class Mixed(gym.Env):
    observation_space = action_space = spaces.Dict(
        done=spaces.Box(-np.inf, 1, (2,), np.float64),
        image=spaces.Box(0, 255, (2, 2), np.uint8),
        inner=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5])]),
        bits=spaces.MultiBinary(3),
        text=spaces.Text(4),
    )

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return action, 0.0, False, False, {}


@pytest.mark.parametrize("vector", [False, True])
def test_nested_spaces_go_both_ways(vector):
    env = wb.GymEnv(SyncVectorEnv([Mixed, Mixed]) if vector else Mixed())
    wb.check_env_specs(env)
    out = env.rollout(3)
    assert (out["action"].exclude("text") == out["next", "observation"].exclude("text")).all()
    assert out["action", "text"] == out["next", "observation", "text"]


def test_a_saved_state_or_a_copy_gives_the_same_episodes():
    env, other = wb.GymEnv("CartPole-v1"), wb.GymEnv("CartPole-v1")
    env.rollout(seed=0)
    other.load_state_dict(json.loads(json.dumps(env.state_dict())))
    twin, expected = copy.deepcopy(env), env.rollout()
    assert (other.rollout() == expected).all() and (twin.rollout() == expected).all()


@pytest.mark.parametrize(
    ("action", "message"),
    [(torch.tensor([0, 1]), r"shape \[\] .* not shape \[2\]"), (torch.tensor(0.5), "whole")],
)
def test_a_bad_action_is_named(action, message):
    with pytest.raises(ValueError, match=message):
        wb.GymEnv("CartPole-v1").rollout(1, lambda td: td.set("action", action))


@pytest.mark.parametrize("missing", ["action", ("action", "inner"), ("action", "text")])
def test_a_missing_part_of_an_action_is_named(missing):
    env = wb.GymEnv(Mixed())
    with pytest.raises(ValueError, match=r'"action" must .* not None'):
        env.step(env.rand_action(env.reset()).exclude(missing))


def test_a_vector_env_that_cannot_reset_one_row_is_refused():
    with pytest.raises(ValueError, match="num_envs=n"):
        wb.GymEnv(gym.make_vec("CartPole-v1", 2, "vector_entry_point"))
