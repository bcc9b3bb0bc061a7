"""How an objective reads a batch and reports its losses."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.chat.ragged import Key

_SOURCES = {
    "advantage": "Call loss.with_advantages(rollout) first, or set it yourself.",
    "value_target": "Call loss.with_advantages(rollout) first, or set it yourself.",
    "log_prob": "Collect the batch with the policy, which records it.",
}


def read(batch: TensorDictBase, key: Key) -> Tensor:
    """An entry of the batch, with 0 at steps that are not ``valid``."""
    value = batch.get(key, None)
    if value is None:
        fix = _SOURCES.get(str(key), "Pass steps as env.rollout returns them.")
        raise KeyError(f"The batch has no {key!r}. {fix}")
    if key == "valid" or (valid := valid_steps(batch)) is None:
        return value
    # Masking the loss is not enough: a NaN in the padding would reach the weights as 0 × NaN.
    return value.masked_fill(~valid.view(valid.shape + (1,) * (value.ndim - valid.ndim)), 0)


def valid_steps(batch: TensorDictBase) -> Tensor | None:
    """Which steps count, or ``None`` if the batch has no padding."""
    return None if batch.get("valid", None) is None else per_step(batch, "valid").bool()


def per_step(batch: TensorDictBase, key: Key) -> Tensor:
    """An entry with one number a step, as ``[*batch]``, so that nothing broadcasts by mistake."""
    value, size = read(batch, key), batch.batch_size
    if value.shape == (*size, 1):
        return value.squeeze(-1)
    if value.shape != size:
        raise ValueError(
            f"{key!r} must hold one number for each step of a batch of size {list(size)}, but it "
            f"is {list(value.shape)}. Check batch_size, and that discrete actions are indices."
        )
    return value


def bellman(batch: TensorDictBase, next_value: Tensor, gamma: float) -> Tensor:
    """``r + γ V(s')``. Only termination drops ``V(s')``; a time limit does not."""
    terminated = per_step(batch, ("next", "terminated")).bool()
    reward = per_step(batch, ("next", "reward")).to(next_value.dtype)
    return reward + gamma * next_value.masked_fill(terminated, 0.0)


def mean(batch: TensorDictBase, losses: Tensor, weighted: bool = True) -> Tensor:
    """The mean of ``[*batch]`` losses over the ``valid`` steps, each times its replay weight."""
    if not losses.numel():
        raise ValueError(f"The batch has no steps: its size is {list(batch.batch_size)}.")
    if weighted and batch.get("priority_weight", None) is not None:
        losses = losses * per_step(batch, "priority_weight")
    if (valid := valid_steps(batch)) is None:
        return losses.mean()
    return losses.where(valid, 0.0).sum() / valid.sum().clamp(min=1)


def report(losses: dict[str, Tensor], **metrics: Tensor) -> TensorDict:
    """Each loss as ``loss_NAME``, their sum as ``loss``, and the metrics without gradients."""
    named = {f"loss_{name}": loss for name, loss in losses.items()}
    named["loss"] = torch.stack(list(losses.values())).sum()
    return TensorDict(named | {name: value.detach() for name, value in metrics.items()}, [])


def within(name: str, value: float, low: float, high: float = float("inf")) -> float:
    """A setting, checked against its range."""
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}.")
    return value


def require(policy: object, *kinds: type) -> None:
    """Refuse a policy that the objective cannot train."""
    if not isinstance(policy, kinds):
        raise TypeError(
            f"This loss trains a {' or a '.join(kind.__name__ for kind in kinds)}, but the policy "
            f"is a {type(policy).__name__}. Wrap your network: wb.{kinds[0].__name__}(network)."
        )
