"""What holds for all ten objectives."""

import pytest
import torch

import workbench as wb
from tests.objectives.classic.helpers import NAMES, OFF_POLICY, ON_POLICY, build

ACTOR_CRITIC = {"actor": "policy", "value": "value", "entropy": "policy"}
SOFT = {"q": "critics", "actor": "policy", "alpha": "log_alpha"}
TRAINS = {
    "reinforce": {"actor": "policy", "value": "value"},
    "a2c": ACTOR_CRITIC,
    "ppo": ACTOR_CRITIC,
    "dqn": {"q": "q"},
    "ddpg": {"q": "critic", "actor": "policy"},
    "td3": {"q": "critics", "actor": "policy"},
    "sac": SOFT,
    "redq": SOFT,
    "cql": SOFT | {"conservative": "critics"},
    "iql": {"q": "critics", "actor": "policy", "value": "value"},
}


def seeded(loss, batch):
    torch.manual_seed(1)
    return loss(batch)


@pytest.mark.parametrize("name", NAMES)
def test_each_loss_reaches_all_of_its_own_network_and_nothing_else(name):
    loss, batch = build(name)
    loss.requires_grad_(True)  # Even then, nothing may reach a target.
    out = loss(batch)
    assert {key for key, value in out.items() if value.requires_grad} == {
        "loss",
        *(f"loss_{part}" for part in TRAINS[name]),
    }
    for part, network in TRAINS[name].items():
        loss.zero_grad()
        out[f"loss_{part}"].backward(retain_graph=True)
        for key, weight in loss.named_parameters():
            assert (weight.grad is not None) == (key.split(".")[0] == network), (part, key)
    torch.testing.assert_close(out["loss"], sum(out[f"loss_{part}"] for part in TRAINS[name]))


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in NAMES), ("ppo", {"discrete": True})], ids=str
)
def test_compiles_to_one_graph_with_the_same_result(name, options):
    loss, batch = build(name, **options)
    if options:
        batch["valid"], batch["priority_weight"] = torch.arange(32) < 10, torch.rand(32)
    torch.compiler.reset()
    compiled = seeded(torch.compile(loss, fullgraph=True, backend="eager"), batch)
    plain = seeded(loss, batch)
    torch.testing.assert_close(compiled.to_dict(), plain.to_dict())
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(o["loss"], weights) for o in (compiled, plain))
    )


def test_a_delayed_actor_costs_two_graphs_however_long_the_run():
    loss, batch = build("td3")
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for step in range(6):
        assert ("loss_actor" in compiled(batch)) == (step % 2 == 0)
        loss.update_targets()
    assert len(graphs) == 2


@pytest.mark.parametrize("name", NAMES)
def test_the_layout_of_a_batch_changes_nothing_and_the_batch_is_left_alone(name):
    loss, batch = build(name)
    before = batch.clone()
    expected = seeded(loss, batch)["loss"]
    torch.testing.assert_close(batch.to_dict(), before.to_dict(), rtol=0, atol=0)
    torch.testing.assert_close(seeded(loss, batch.reshape(4, 8))["loss"], expected)
    batch["next", "reward"] = batch["next", "reward"].squeeze(-1)
    torch.testing.assert_close(seeded(loss, batch)["loss"], expected)


@pytest.mark.parametrize("name", [*ON_POLICY, "dqn", "ddpg", "iql"])
def test_padding_counts_in_neither_the_sum_nor_the_divisor(name):
    loss, batch = build(name, discrete=name in ON_POLICY)
    expected = loss(batch[:10])["loss"]
    batch["valid"] = torch.arange(32) < 10
    torch.testing.assert_close(loss(batch)["loss"], expected)
    batch["valid"] = torch.zeros(32, dtype=torch.bool)
    assert loss(batch)["loss"] == 0


@pytest.mark.parametrize("name", NAMES)
def test_what_the_padding_holds_reaches_no_loss_and_no_gradient(name):
    loss, batch = build(name)
    batch["valid"] = (torch.arange(32) < 10).float()
    spoiled = batch.clone()
    for key, leaf in spoiled.items(include_nested=True, leaves_only=True):
        if key != "valid":
            leaf[10:] = torch.nan if leaf.is_floating_point() else -100
    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    outs = [seeded(loss, steps) for steps in (spoiled, batch)]
    torch.testing.assert_close(*(out.to_dict() for out in outs))
    torch.testing.assert_close(*(torch.autograd.grad(out["loss"], weights) for out in outs))


@pytest.mark.parametrize("name", ON_POLICY)
def test_padding_reaches_no_advantage(name):
    loss, batch = build(name)
    batch["next", "done"][9] = batch["next", "terminated"][9] = False
    expected = loss.with_advantages(batch[:10])["advantage"]
    batch["valid"] = torch.arange(32) < 10
    torch.testing.assert_close(loss.with_advantages(batch)["advantage"][:10], expected)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_float64_rewards_train_float32_networks(name):
    loss, batch = build(name)
    expected = seeded(loss, batch)["loss"]
    batch["next", "reward"] = batch["next", "reward"].double()
    torch.testing.assert_close(total := seeded(loss, batch)["loss"], expected)
    total.backward()


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_state_dict_restores_networks_targets_and_the_actors_turn(name):
    loss, batch = build(name, tau=0.5)
    loss.update_targets()
    restored, _ = build(name, tau=0.5)
    assert seeded(restored, batch)["loss"] != seeded(loss, batch)["loss"]
    restored.load_state_dict(loss.state_dict())
    assert seeded(restored, batch)["loss"] == seeded(loss, batch)["loss"]


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_in_another_precision(name):
    loss, batch = build(name)
    batch = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    assert loss.double()(batch)["loss"].dtype == torch.float64


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dqn", {"gamma": 99}, "gamma must be from 0 to 1, not 99"),
        ("a2c", {"lmbda": float("nan")}, "lmbda must be from 0 to 1, not nan"),
        ("ppo", {"clip": -0.2}, "clip must be"),
        ("sac", {"tau": 2}, "tau must be"),
        ("sac", {"alpha": 0}, "alpha must be"),
        ("td3", {"policy_delay": 0}, "policy_delay must be"),
        ("redq", {"subset": 11}, "subset must be at most 10, not 11"),
        ("td3", {"policy_delay": 2.5}, "policy_delay must be a whole number"),
        ("cql", {"samples": 0}, "samples must be"),
        ("iql", {"expectile": 70}, "expectile must be"),
    ],
)
def test_a_setting_out_of_range_is_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        build(name, **options)


def test_wrong_networks_are_refused_with_the_fix():
    policy, critic = wb.TanhNormalPolicy(wb.MLP(8, 8)), wb.MLP(12, 1)
    _, batch = build("sac")
    with pytest.raises(TypeError, match=r"is a MLP.*wb.TanhNormalPolicy\(network\)"):
        wb.SACLoss(policy.network, [critic])
    with pytest.raises(TypeError, match="list of critics"):
        wb.SACLoss(policy, critic)
    with pytest.raises(ValueError, match="separate networks"):
        wb.SACLoss(policy, [critic] * 2)
    with pytest.raises(ValueError, match="Give it one output"):
        wb.SACLoss(policy, [wb.MLP(12, 32)])(batch)
    with pytest.raises(ValueError, match="two outputs for each action dimension"):
        wb.IQLLoss(wb.TanhNormalPolicy(wb.MLP(8, 2)), [critic], wb.MLP(8, 1))(batch)


def test_wrong_batches_are_refused_with_the_fix():
    loss, batch = build("ppo", discrete=True)
    with pytest.raises(KeyError, match=r"no 'advantage'.*with_advantages"):
        loss(batch.exclude("advantage"))
    with pytest.raises(KeyError, match=r"no 'log_prob'.*with the policy"):
        loss(batch.exclude("log_prob"))
    with pytest.raises(ValueError, match="no steps"):
        loss(batch[:0])
    batch["action"] = torch.nn.functional.one_hot(batch["action"], 4)
    with pytest.raises(ValueError, match=r"'action'.*\[32, 4\].*indices"):
        loss(batch)


def test_the_actors_loss_leaves_the_critics_as_it_found_them_even_after_an_error():
    loss, batch = build("ddpg")
    loss.critic.layers[0].requires_grad_(False)
    before = [weight.requires_grad for weight in loss.parameters()]
    loss(batch)
    assert [weight.requires_grad for weight in loss.parameters()] == before
    loss.policy.network = wb.MLP(8, 3)  # The critic cannot take these actions.
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        loss(batch)
    assert [weight.requires_grad for weight in loss.parameters()] == before
