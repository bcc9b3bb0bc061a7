"""TorchRL's form of each objective, with the weights and settings of ours."""

import copy

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import ProbabilisticActor, QValueActor, TanhNormal, ValueOperator

import workbench as wb
from tests.objectives.classic.helpers import ACTIONS


class MeanAndDeviation(nn.Module):
    def forward(self, output):
        mean, log_std = output.chunk(2, -1)
        return mean, log_std.clamp(-5, 2).exp()


def actor_of(policy):
    network = copy.deepcopy(policy.network)
    if isinstance(policy, wb.DeterministicPolicy):
        return TensorDictModule(nn.Sequential(network, nn.Tanh()), ["observation"], ["action"])
    if isinstance(policy, wb.CategoricalPolicy):
        keys, distribution = ["logits"], torch.distributions.Categorical
    else:
        network = nn.Sequential(network, MeanAndDeviation())
        keys, distribution = ["loc", "scale"], TanhNormal
    module = TensorDictModule(network, ["observation"], keys)
    return ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True)


def value_of(network, *keys):
    return ValueOperator(copy.deepcopy(network), ["observation", *keys])


def load(params, *networks):
    """Copy the weights of one network, or of an ensemble, into TorchRL's parameters."""
    theirs = TensorDict(params.data.to_dict()).flatten_keys(".")
    for name, _ in networks[0].named_parameters():
        (key,) = [key for key in list(theirs.keys()) if key.endswith(name)]
        weights = torch.stack([network.get_parameter(name).detach() for network in networks])
        theirs[key].copy_(weights.view_as(theirs[key]))


def peer_of(name, loss, batch):
    """``(TorchRL's loss, its batch)``."""
    batch = batch.clone()
    if name in ("reinforce", "a2c", "ppo"):
        batch.rename_key_("log_prob", "action_log_prob")
        return _on_policy(name, loss), batch
    peer = {"dqn": _dqn, "ddpg": _ddpg}.get(name, _with_ensemble)(name, loss)
    peer.make_value_estimator(gamma=loss.gamma)
    objectives.SoftUpdate(peer, tau=loss.tau)
    _load_targets(name, peer, loss.targets)
    return peer, batch


def _on_policy(name, loss):
    networks = actor_of(loss.policy), value_of(loss.value)
    if name == "reinforce":
        return objectives.ReinforceLoss(*networks, loss_critic_type="l2")
    weights = {"entropy_coeff": loss.entropy_weight, "critic_coeff": loss.value_weight}
    if name == "a2c":
        return objectives.A2CLoss(*networks, loss_critic_type="l2", **weights)
    return objectives.ClipPPOLoss(
        *networks, loss_critic_type="l2", clip_epsilon=loss.clip, **weights
    )


def _dqn(name, loss):
    q = QValueActor(copy.deepcopy(loss.q), action_space="categorical")
    return objectives.DQNLoss(
        q, loss_function="smooth_l1", double_dqn=loss.double_q, action_space="categorical"
    )


def _ddpg(name, loss):
    critic = value_of(loss.critic, "action")
    return objectives.DDPGLoss(actor_of(loss.policy), critic, delay_actor=True)


def _with_ensemble(name, loss):
    networks = actor_of(loss.policy), value_of(loss.critics.members[0], "action")
    options = {"loss_function": "l2"}
    if name == "iql":
        options |= {"temperature": loss.beta, "expectile": loss.expectile}
        peer = objectives.IQLLoss(*networks, value_of(loss.value), **options)
    elif name == "td3":
        options |= {"policy_noise": loss.noise, "noise_clip": loss.noise_clip}
        peer = objectives.TD3Loss(*networks, bounds=(-1.0, 1.0), **options)
    else:
        options |= {"alpha_init": loss.log_alpha.exp().item()}
        options |= {"action_spec": Bounded(-1, 1, (ACTIONS,))}
        if name == "cql":
            options |= {"min_q_weight": loss.penalty, "num_random": loss.samples}
        peer = getattr(objectives, f"{name.upper()}Loss")(*networks, **options)
    load(peer.qvalue_network_params, *loss.critics.members)
    return peer


def _load_targets(name, peer, targets):
    if name in ("dqn", "ddpg"):
        load(peer.target_value_network_params, targets["q" if name == "dqn" else "critic"])
    else:
        load(peer.target_qvalue_network_params, *targets["critics"].members)
    if "policy" in targets:
        load(peer.target_actor_network_params, targets["policy"].network)
