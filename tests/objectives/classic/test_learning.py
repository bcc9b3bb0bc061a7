"""The script behind the table in docs/classic.md."""

import gymnasium
import pytest
import torch

import workbench as wb
from tests.benchmarks import learn


def test_the_score_is_the_return_of_each_envs_first_episode():
    torch.manual_seed(0)
    policy = wb.CategoricalPolicy(wb.MLP(4, 2))
    returns = []
    for state in learn.envs(learn.CARTPOLE, 5).reset(seed=3)["observation"]:
        env = gymnasium.make("CartPole-v1")
        env.reset()
        env.unwrapped.state, observation = state.double().numpy(), state
        total, fell = 0, False
        while not fell:
            observation, reward, fell, *_ = env.step(int(policy.best(torch.as_tensor(observation))))
            total += reward
        returns.append(total)
    assert learn.evaluate(learn.CARTPOLE, policy, 5, seed=3) == pytest.approx(sum(returns) / 5)


def test_a_run_that_falls_short_is_printed_and_fails_the_script(monkeypatch, capsys):
    untrained = learn.Trained(learn.PENDULUM, learn.stochastic(), steps=0)
    monkeypatch.setitem(learn.RECIPES, "SAC", lambda seed: untrained)
    monkeypatch.setitem(learn.TEST, "episodes", 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with pytest.raises(SystemExit, match="Short of the goal: SAC with seed 4"):
        learn.main(["sac", "--seeds", "4"])
    assert "| SAC " in capsys.readouterr().out
