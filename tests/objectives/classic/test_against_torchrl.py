"""With the same weights, batch and noise, each loss and its gradient's norm equal TorchRL's."""

import math

import pytest
import torch

from tests.objectives.classic.helpers import ACTIONS, build

SIZE, SAMPLES = 32, 10

# Our name for each loss, and TorchRL's.
ACTOR_CRITIC = {"actor": "loss_objective", "value": "loss_critic", "entropy": "loss_entropy"}
TWIN = {"actor": "loss_actor", "q": "loss_qvalue"}
KEYS = {
    "reinforce": {"actor": "loss_actor", "value": "loss_value"},
    "a2c": ACTOR_CRITIC,
    "ppo": ACTOR_CRITIC,
    "dqn": {"q": "loss"},
    "ddpg": {"actor": "loss_actor", "q": "loss_value"},
    "td3": TWIN,
    "sac": TWIN | {"alpha": "loss_alpha"},
    "redq": TWIN,  # Its loss_alpha differs: see test_by_hand.py.
    "cql": TWIN | {"alpha": "loss_alpha", "conservative": "loss_cql"},
    "iql": TWIN | {"value": "loss_value"},
}
CASES = [
    *[(name, {}) for name in KEYS],
    *[(name, {"discrete": True}) for name in ("reinforce", "a2c", "ppo")],
    ("ppo", {"clip": 0.05, "entropy_weight": 0.3, "value_weight": 2.0}),
    ("dqn", {"double": False, "gamma": 0.5}),
    ("td3", {"noise": 0.8, "noise_clip": 0.9}),
    ("sac", {"alpha": 0.3}),
    ("redq", {"alpha": 0.3}),
    ("cql", {"alpha": 0.3, "penalty": 0.5}),
    ("iql", {"expectile": 0.9, "beta": 40.0}),
]


@pytest.fixture
def same_noise(monkeypatch):
    """Give each step the same noise in both libraries, whatever the order and layout of draws."""
    generator = torch.Generator().manual_seed(1)
    normal = torch.randn(SAMPLES, SIZE, ACTIONS, generator=generator)
    uniform = torch.rand(SAMPLES, SIZE, ACTIONS, generator=generator) * 2 - 1

    def laid_out(noise, shape):
        if shape[0] == SIZE * SAMPLES:
            return noise.transpose(0, 1).reshape(shape)
        return noise if math.prod(shape) == noise.numel() else noise[0].expand(shape)

    def patch():
        monkeypatch.setattr(torch, "randn_like", lambda x: laid_out(normal, x.shape))
        monkeypatch.setattr(torch.Tensor, "uniform_", lambda x, *_: laid_out(uniform, x.shape))
        monkeypatch.setattr(
            "torch.distributions.normal._standard_normal",
            lambda shape, **_: laid_out(normal, shape),
        )

    return patch


def gradient_norm(loss, module):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients]).double().norm()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_losses_and_gradient_norms_equal_torchrl(name, options, same_noise):
    from tests.objectives.classic.peers import peer_of

    loss, batch = build(name, size=SIZE, **options)
    peer, peer_batch = peer_of(name, loss, batch)
    same_noise()
    torch.manual_seed(2)  # For REDQ's choice of critics.
    ours = loss(batch)
    torch.manual_seed(2)
    theirs = peer(peer_batch)
    for key, peer_key in KEYS[name].items():
        value, expected = ours[f"loss_{key}"], theirs[peer_key]
        torch.testing.assert_close(value, expected, rtol=0, atol=1e-5)
        torch.testing.assert_close(
            gradient_norm(value, loss), gradient_norm(expected, peer), rtol=1e-5, atol=1e-5
        )
