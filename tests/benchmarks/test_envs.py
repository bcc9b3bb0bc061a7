"""Envs, `step_mdp` and collectors beside TorchRL, and the transform graph beside its ideal."""

import itertools
import time
from functools import partial

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torch import nn

import workbench as wb

STEPS = 1000
SIDES = ["workbench", "torchrl"]
ACTING = ["random", "greedy policy", "sampling policy"]


def library(side):
    return wb if side == "workbench" else pytest.importorskip("torchrl.envs")


def cartpole(side):
    # An index is the cheaper of TorchRL's two action encodings.
    options = {"categorical_action_encoding": True} if side == "torchrl" else {}
    return library(side).GymEnv("CartPole-v1", **options)


def text_env(side):
    lib = library(side)

    class Text(lib.EnvBase):
        def __init__(self):
            super().__init__()
            specs = wb if side == "workbench" else pytest.importorskip("torchrl.data")
            text = wb.NonTensor(str) if specs is wb else specs.NonTensor(example_data="")
            self.observation_spec = specs.Composite(text=text)
            self.action_spec = specs.Categorical(2)

        def _set_seed(self, seed):
            pass

        def _reset(self, td, **options):
            self.count = 0
            return TensorDict(text=NonTensorData("step 0"))

        def _step(self, td):
            self.count += 1
            done = torch.tensor([self.count == 50])
            text = NonTensorData(f"step {self.count}")
            return TensorDict(text=text, reward=torch.ones(1), done=done, terminated=done.clone())

    return Text()


def build(side, kind, make):
    lib = library(side)
    if kind == "transformed":
        return lib.TransformedEnv(make(side), lib.StepCounter(50))
    if kind == "serial":
        return lib.SerialEnv(3, partial(make, side))
    if kind == "parallel":
        return lib.ParallelEnv(3, partial(make, side))
    return make(side)


@pytest.fixture(scope="module")
def envs():
    """Builds each env once, as workers are slow to start. An idle one uses no processor."""
    built = {}

    def get(*key):
        if key not in built:
            built[key] = build(*key)
        return built[key]

    yield get
    for env in built.values():
        env.close()


def time_rollouts(benchmark, env, policy=None):
    with torch.no_grad():
        env.rollout(60, policy, break_when_any_done=False)
        run = partial(env.rollout, STEPS, policy, break_when_any_done=False)
        rounds = 3 if env.batch_size else 7
        assert benchmark.pedantic(run, rounds=rounds).shape[-1] == STEPS


def chooser(acting):
    """From observations to actions, through a 4-64-2 network."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    if acting == "greedy policy":
        return lambda observation: net(observation).argmax(-1)
    return lambda observation: torch.multinomial(net(observation).softmax(-1), 1)[..., 0]


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("acting", ACTING)
@pytest.mark.parametrize("kind", ["simple", "transformed", "serial", "parallel"])
def test_cartpole(benchmark, envs, kind, acting, side):
    benchmark.group = f"envs: CartPole {kind}, {acting}"
    choose = chooser(acting)

    def policy(td):
        return td.set("action", choose(td["observation"]))

    time_rollouts(benchmark, envs(side, kind, cartpole), None if acting == "random" else policy)


@pytest.mark.parametrize("side", ["floor"])
@pytest.mark.parametrize("acting", ACTING)
def test_bare_gymnasium(benchmark, acting, side):
    """The same steps in a plain loop that records nothing."""
    benchmark.group = f"envs: CartPole simple, {acting}"
    env, choose = cartpole("workbench").env, chooser(acting)
    drawn = torch.randint(2, (STEPS,)).tolist()

    @torch.no_grad()
    def run():
        observation, _ = env.reset()
        for action in drawn:
            if acting != "random":
                action = choose(torch.from_numpy(observation)).item()
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                observation, _ = env.reset()

    benchmark.pedantic(run, rounds=11)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["single", "serial", "parallel"])
def test_non_tensor(benchmark, envs, kind, side):
    benchmark.group = f"envs: text {kind}"
    time_rollouts(benchmark, envs(side, kind, text_env))


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("form", ["".join(bits) for bits in itertools.product("01", repeat=5)])
def test_step_mdp(benchmark, form, side):
    """The digits are: nested keys, keep_other, exclude_reward, exclude_done, exclude_action."""
    benchmark.group = f"envs: step_mdp {form}"
    nested, *flags = (bit == "1" for bit in form)
    names = ["keep_other", "exclude_reward", "exclude_done", "exclude_action"]
    options = dict(zip(names, flags, strict=True))

    def part(*keys):
        return {("agent", key) if nested else key: torch.zeros(4, 1) for key in keys}

    if nested:
        options |= {f"{key}_keys": [("agent", key)] for key in ("action", "reward", "done")}
    td = TensorDict(part("observation", "action", "done", "other"), [4])
    td["next"] = TensorDict(part("observation", "reward", "done"), [4])
    run = partial(library(side).step_mdp, td, **options)
    benchmark.pedantic(run, rounds=10, iterations=100, warmup_rounds=1)


def frames_env(side):
    import gymnasium as gym
    import numpy as np

    class Frames(gym.Env):
        observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        action_space = gym.spaces.Discrete(4)

        def reset(self, seed=None, options=None):
            self.count = 0
            return np.zeros((4, 84, 84), np.uint8), {}

        def step(self, action):
            self.count += 1
            return np.full((4, 84, 84), self.count, np.uint8), 1.0, self.count == 100, False, {}

    if side == "workbench":
        return wb.GymEnv(Frames())
    return library(side).GymWrapper(Frames(), categorical_action_encoding=True, from_pixels=False)


@pytest.mark.parametrize("side", SIDES)
def test_collector(benchmark, side):
    benchmark.group = "envs: collector of 500 (4,84,84) frames"
    lib = wb if side == "workbench" else pytest.importorskip("torchrl.collectors")
    batches = iter(lib.Collector(frames_env(side), None, frames_per_batch=500))
    assert benchmark.pedantic(next, (batches,), rounds=5, warmup_rounds=1).numel() == 500


# Each is (reads, writes, seconds).
GRAPHS = {
    "four independent": ([("observation", key, 0.05) for key in "abcd"], 0.05),
    "diamond": (
        [("observation", "a", 0.02), ("a", "b", 0.06), ("a", "c", 0.04), (["b", "c"], "d", 0.02)],
        0.1,
    ),
}


@pytest.mark.parametrize("side", ["workbench", "in turn", "floor"])
@pytest.mark.parametrize("shape", GRAPHS)
def test_graph(benchmark, shape, side):
    benchmark.group = f"envs: graph, {shape}"
    nodes, longest_path = GRAPHS[shape]
    if side == "floor":
        benchmark.pedantic(time.sleep, (longest_path,), rounds=5)
        return

    def wait(seconds, first, *others):
        time.sleep(seconds)
        return first

    transforms = [wb.FunctionTransform(partial(wait, s), a, b) for a, b, s in nodes]
    with wb.TransformedEnv(cartpole("workbench"), *transforms, concurrent=side != "in turn") as env:
        td = env.rand_action(env.reset())
        benchmark.pedantic(env.step, (td,), rounds=5)
