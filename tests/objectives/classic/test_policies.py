import pytest
import torch
from scipy.stats import chisquare
from tensordict import TensorDict
from torch import distributions, nn

import workbench as wb


def observing(values, count=20_000):
    """The policies below have no network, so the observation is the network's output."""
    torch.manual_seed(0)
    return TensorDict({"observation": torch.tensor(values).expand(count, -1)}, [count])


def test_a_categorical_policy_samples_its_probabilities_and_records_them():
    chances = torch.tensor([0.5, 0.3, 0.2, 0.0])
    policy = wb.CategoricalPolicy(nn.Identity())
    td = policy(observing(chances.log().tolist()))
    assert td["action"].max() == 2
    assert chisquare(td["action"].bincount(), [10_000, 6_000, 4_000]).pvalue > 0.01
    torch.testing.assert_close(td["log_prob"], chances[td["action"]].log())
    assert (policy.greedy(td)["action"] == 0).all()


def test_epsilon_greedy_spreads_epsilon_over_all_actions():
    policy = wb.EpsilonGreedyPolicy(nn.Identity(), epsilon=0.3)
    td = policy(observing([1.0, 5.0, 2.0]))
    assert chisquare(td["action"].bincount(), [2_000, 16_000, 2_000]).pvalue > 0.01
    policy.epsilon = 0.0
    assert (policy(td)["action"] == 1).all()


def test_a_deterministic_policy_explores_around_its_best_action_within_the_bounds():
    policy = wb.DeterministicPolicy(nn.Identity(), low=[0, -1], high=[10, 1], noise=0.1)
    action = policy(observing([0.0, 50.0]))["action"]
    assert action[:, 0].mean().item() == pytest.approx(5, abs=0.02)
    assert action[:, 0].std().item() == pytest.approx(0.5, abs=0.02)
    assert action[:, 1].max() == 1
    assert policy.greedy(observing([0.0, 50.0], 1))["action"].tolist() == [[5.0, 1.0]]


def test_the_tanh_normal_density_is_torchs_transformed_normal():
    policy = wb.TanhNormalPolicy(nn.Identity(), low=[0, -1], high=[10, 1]).double()
    output = torch.tensor([0.3, -1.0, -0.5, 0.2], dtype=torch.float64)
    stretch = distributions.AffineTransform(torch.tensor([5.0, 0.0]), torch.tensor([5.0, 1.0]))
    reference = distributions.TransformedDistribution(
        distributions.Normal(output[:2], output[2:].exp()), [distributions.TanhTransform(), stretch]
    )
    torch.manual_seed(0)
    action, log_prob = policy.distribution(output).draw(100)
    torch.testing.assert_close(log_prob, reference.log_prob(action).sum(-1))
    torch.testing.assert_close(policy.distribution(output).log_prob(action), log_prob)


def test_a_saturated_action_has_a_finite_log_prob_and_a_ratio_of_one():
    policy = wb.TanhNormalPolicy(nn.Identity(), -2, 2)
    td = policy(observing([30.0, 0.0], 5))
    assert (td["action"] == 2).all()
    output = td["observation"].clone().requires_grad_()
    distribution = policy.distribution(output)
    assert torch.equal(distribution.log_prob(td["action"]), td["log_prob"])
    (distribution.log_prob(td["action"]) + distribution.draw()[1]).sum().backward()
    assert td["log_prob"].isfinite().all() and output.grad.isfinite().all()


@pytest.mark.parametrize("bounds", [(1, 1), (2, -2), (0, float("inf")), ([0, 0], [1, -1])])
def test_impossible_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="finite with low < high"):
        wb.TanhNormalPolicy(nn.Identity(), *bounds)
