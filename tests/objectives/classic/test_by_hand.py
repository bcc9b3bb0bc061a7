"""Values worked out on paper: where we differ from TorchRL, and what it cannot check."""

import math

import pytest
import torch
from tensordict import TensorDict
from torch import nn

import workbench as wb
from tests.objectives.classic.helpers import build


def linear(weights, bias):
    """A network that computes ``weights @ inputs + bias``."""
    network = wb.MLP(len(weights[0]), len(weights), hidden=())
    with torch.no_grad():
        network.layers[0].weight.copy_(torch.tensor(weights))
        network.layers[0].bias.copy_(torch.tensor(bias))
    return network


def constant_critic(value):
    return linear([[0.0, 0.0]], [value])


def transitions(reward, action, *, now=0.0, after=0.0, terminated=False, done=None):
    def column(values):
        return torch.as_tensor(values).expand(len(reward))[:, None]

    following = {
        "observation": column(after),
        "reward": column(reward),
        "terminated": column(terminated),
        "done": column(terminated if done is None else done),
    }
    steps = {"observation": column(now), "action": torch.tensor(action), "next": following}
    return TensorDict(steps, [len(reward)])


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)


def standard_policy(*bounds):
    """Mean 0 and deviation 1. With no noise and bounds ±1, its log-density is LOG_PI."""
    return wb.TanhNormalPolicy(linear([[0.0], [0.0]], [0.0, 0.0]), *bounds)


LOG_PI = -0.5 * math.log(2 * math.pi)


def test_redq_temperature_loss_is_sacs(no_noise):
    critics = [constant_critic(value) for value in (1.0, 2.0, 6.0)]
    loss = wb.REDQLoss(standard_policy(), critics, alpha=0.5)
    out = loss(transitions([0.0], [[0.0]]))
    assert out["loss_alpha"].item() == pytest.approx(-math.log(0.5) * (LOG_PI - 1))
    assert out["loss_actor"].item() == pytest.approx(0.5 * LOG_PI - 3)


def test_redq_draws_each_pair_of_critics(no_noise):
    # The minimum over a pair from (1, 2, 6) is 1 two times in three, and otherwise 2.
    torch.manual_seed(0)
    critics = [constant_critic(value) for value in (1.0, 2.0, 6.0)]
    loss = wb.REDQLoss(standard_policy(), critics, alpha=1e-9, gamma=1.0)
    batch = transitions([0.0], [[0.0]])
    targets = [round(6 - loss(batch)["td_error"].item()) for _ in range(120)]
    assert set(targets) == {1, 2}
    assert 65 < targets.count(1) < 95


@pytest.mark.parametrize("bound", [0.01, 1.0, 50.0])
def test_the_entropy_target_does_not_depend_on_the_unit_of_action(no_noise, bound):
    loss = wb.SACLoss(standard_policy(-bound, bound), [constant_critic(0.0)], alpha=0.5)
    out = loss(transitions([0.0], [[0.0]]))
    assert out["entropy"].item() == pytest.approx(math.log(bound) - LOG_PI)
    assert out["loss_alpha"].item() == pytest.approx(-math.log(0.5) * (LOG_PI - 1))


def test_an_entropy_target_that_is_given_is_used_as_it_is(no_noise):
    loss = wb.SACLoss(standard_policy(-2, 2), [constant_critic(0.0)], alpha=0.5, target_entropy=3)
    expected = -math.log(0.5) * (LOG_PI - math.log(2) + 3)
    assert loss(transitions([0.0], [[0.0]]))["loss_alpha"].item() == pytest.approx(expected)


def test_cql_draws_its_uniform_actions_within_the_bounds(no_noise):
    # Q(s, a) = a on [1, 5]. The policy always picks 3, at a density of exp(LOG_PI) / 2.
    torch.manual_seed(0)
    count = 20_000
    loss = wb.CQLLoss(standard_policy(1, 5), [linear([[0.0, 1.0]], [0.0])], samples=count)
    integral, policy_terms = math.exp(5) - math.exp(1), 2 * math.exp(3) / (math.exp(LOG_PI) / 2)
    expected = math.log(count * (integral + policy_terms)) - 2
    out = loss(transitions([0.0], [[2.0]]))
    assert out["loss_conservative"].item() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("noise", "action"), [(1.0, 2.0), (9.0, 5.0), (-9.0, -5.0)])
def test_td3_noise_is_a_share_of_the_range(monkeypatch, noise, action):
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.full_like(x, noise))
    policy = wb.DeterministicPolicy(linear([[0.0]], [0.0]), -10, 10)
    loss = wb.TD3Loss(policy, [linear([[0.0, 1.0]], [0.0])], gamma=1.0)
    # Q(s, a) = a, so the target is 10 plus the noisy action, and Q(s, 0) is 0.
    assert loss(transitions([10.0], [[0.0]]))["td_error"].item() == pytest.approx(10 + action)


def test_replay_weights_multiply_each_loss_and_are_not_normalised_again():
    loss = wb.DQNLoss(wb.EpsilonGreedyPolicy(linear([[0.0]], [0.0])))
    batch = transitions([0.5, -3.0], [0, 0], terminated=True)
    batch["priority_weight"] = torch.tensor([1.0, 0.2])
    out = loss(batch)
    assert out["loss"].item() == pytest.approx((0.125 + 0.2 * 2.5) / 2)
    assert out["td_error"].tolist() == [0.5, 3.0]


@pytest.mark.parametrize(("terminated", "expected"), [(False, 10.0), (True, 1.0)])
def test_a_time_limit_keeps_the_next_value_and_termination_drops_it(terminated, expected):
    batch = transitions([1.0], [0], after=10.0, done=True, terminated=terminated)
    identity = linear([[1.0]], [0.0])
    dqn = wb.DQNLoss(wb.EpsilonGreedyPolicy(identity), gamma=0.9)
    assert dqn(batch)["td_error"].item() == pytest.approx(expected)
    a2c = wb.A2CLoss(wb.CategoricalPolicy(linear([[0.0]], [0.0])), identity, gamma=0.9)
    assert a2c.with_advantages(batch)["advantage"].item() == pytest.approx(expected)


def test_reinforce_subtracts_its_baseline_from_the_return_to_go():
    policy = wb.CategoricalPolicy(linear([[0.0], [0.0]], [0.0, 0.0]))
    rollout = transitions([1.0, 2.0, 4.0], [0, 1, 0], done=[False, True, True])
    loss = wb.ReinforceLoss(policy, linear([[0.0]], [3.0]), gamma=0.5)
    batch = loss.with_advantages(rollout)
    assert batch["value_target"].flatten().tolist() == [2.0, 2.0, 4.0]
    assert batch["advantage"].flatten().tolist() == [-1.0, -1.0, 1.0]
    assert "advantage" not in rollout

    plain = wb.ReinforceLoss(policy, gamma=0.5)
    out = plain(plain.with_advantages(rollout))
    assert set(out.keys()) == {"loss", "loss_actor"}
    assert out["loss"].item() == pytest.approx(8 / 3 * math.log(2))


def test_ppo_clips_only_the_moves_that_would_help():
    policy = wb.CategoricalPolicy(linear([[0.0], [0.0]], [0.0, 0.0]))
    batch = transitions([0.0] * 3, [0] * 3)
    batch["log_prob"] = torch.tensor([0.25, 0.25, 0.5]).log()  # The ratios are 2, 2 and 1.
    batch["advantage"], batch["value_target"] = torch.tensor([1.0, -1.0, 1.0]), torch.zeros(3)
    out = wb.PPOLoss(policy, linear([[0.0]], [0.0]))(batch)
    assert out["loss_actor"].item() == pytest.approx((-1.2 + 2 - 1) / 3, abs=1e-6)
    assert out["clipped"].item() == pytest.approx(2 / 3)


def test_targets_move_by_tau_and_take_buffers_whole():
    network = nn.Sequential(linear([[0.0]], [0.0]), nn.BatchNorm1d(1))
    loss = wb.DQNLoss(wb.EpsilonGreedyPolicy(network), tau=0.25)
    network[0].layers[0].bias.data.fill_(8.0)
    network[1].running_mean.fill_(5.0)
    loss.update_targets()
    loss.update_targets()
    assert loss.targets["q"][0].layers[0].bias.item() == 3.5
    assert loss.targets["q"][1].running_mean.item() == 5.0


def test_td3_moves_its_actor_and_its_targets_every_other_step():
    loss, batch = build("td3")
    target = next(loss.targets.parameters())
    seen = []
    for _ in range(4):
        before, has_actor = target.clone(), "loss_actor" in loss(batch)
        loss.update_targets()
        seen.append((has_actor, not torch.equal(before, target)))
    assert seen == [(True, True), (False, False)] * 2


def test_redq_can_update_its_critics_several_times_for_each_actor_update():
    loss, batch = build("redq", policy_delay=3)
    seen = []
    for _ in range(4):
        seen.append(sorted(key for key in list(loss(batch).keys()) if key.startswith("loss_")))
        loss.update_targets()
    everything = ["loss_actor", "loss_alpha", "loss_q"]
    assert seen == [everything, ["loss_q"], ["loss_q"], everything]
