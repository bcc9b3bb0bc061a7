"""Return and advantage estimators over ``[*batch, time, 1]`` tensors.

``done`` marks the last step of an episode, for any reason. ``terminated`` marks those after which
nothing more can be earned. A step that is done but not terminated was cut short, so it keeps the
value of the state that it reached, as does the last step of every row. The results are targets,
and carry no gradient.
"""

import torch
from torch import Tensor

from workbench._native import buffers as native


def gae(
    *,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 0.95,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation (Schulman et al., 2015, arXiv:1506.02438).

    ::

        delta[t] = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        advantage[t] = delta[t] + gamma * lmbda * (1 - done[t]) * advantage[t + 1]

    Args:
        reward: ``[*batch, time, 1]``, like every tensor here.
        value: The value of the state that each step starts from.
        next_value: The value of the state that each step reaches, before any reset.
        done: True at an episode's last step, whether it terminated or was truncated.
        terminated: True where the episode really ended, so that ``next_value`` does not count.
        gamma: The discount: a number, or a tensor with one for each step.
        lmbda: 0 trusts the values after one step; 1 follows the rewards to the episode's end.

    Returns:
        ``(advantage, value_target)``, where the target is ``advantage + value``.
    """
    advantage = _estimate(reward, value, next_value, done, terminated, gamma, lmbda)
    return advantage, advantage + value.detach()


def td_lambda_return(
    *,
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor = 0.99,
    lmbda: float = 0.95,
) -> Tensor:
    """The TD(λ) return. The arguments are those of :func:`gae`.

    ::

        G[t] = reward[t] + gamma * ((1 - lmbda) * next_value[t] + lmbda * G[t + 1])

    At an episode's last step, and a row's, it is the TD(0) return.
    """
    return _estimate(reward, None, next_value, done, terminated, gamma, lmbda)


def td1_return(
    *,
    reward: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor = 0.99,
) -> Tensor:
    """The discounted sum of rewards, ``G[t] = reward[t] + gamma * G[t + 1]``.

    ``next_value`` stands in for the rest of an episode that was cut short. The arguments are
    those of :func:`gae`.
    """
    return _estimate(reward, None, next_value, done, terminated, gamma, 1.0)


def td0_return(
    *, reward: Tensor, next_value: Tensor, terminated: Tensor, gamma: float | Tensor = 0.99
) -> Tensor:
    """The one-step return, ``reward + gamma * (1 - terminated) * next_value``.

    It looks at no other step, so it also suits a batch of unrelated transitions.
    """
    dtype = _check(reward, gamma, 0.0, {"next_value": next_value}, {"terminated": terminated})
    # In half precision, the rounding of the product is as large as the discount.
    bootstrap = next_value.to(torch.promote_types(dtype, torch.float32)).masked_fill(terminated, 0)
    return (reward + gamma * bootstrap).detach().to(dtype)


def _estimate(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor,
    lmbda: float,
) -> Tensor:
    """The GAE advantage or, with no ``value``, the TD(λ) return."""
    values = {"next_value": next_value} | ({} if value is None else {"value": value})
    dtype = _check(reward, gamma, lmbda, values, {"done": done, "terminated": terminated})
    if reward.ndim < 2 or reward.shape[-1] != 1:
        raise ValueError(
            f"The tensors must be [*batch, time, 1], but reward is {list(reward.shape)}. "
            "Add the last dimension with .unsqueeze(-1)."
        )
    lmbda = float(lmbda)
    if not reward.is_cpu or torch.compiler.is_compiling():
        return _scan_torch(reward, value, next_value, done, terminated, gamma, lmbda).to(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    gammas = None
    if isinstance(gamma, Tensor) and gamma.ndim:
        gammas, gamma = gamma.to(wide).expand_as(reward).contiguous().numpy(force=True), 0.0
    out = native.scan(
        reward.to(wide).numpy(force=True),
        None if value is None else value.to(wide).numpy(force=True),
        next_value.to(wide).numpy(force=True),
        done.numpy(),
        terminated.numpy(),
        gammas,
        gamma.item() if isinstance(gamma, Tensor) else float(gamma),
        lmbda,
    )
    return torch.from_numpy(out).to(dtype)


@torch.no_grad()
def _scan_torch(
    reward: Tensor,
    value: Tensor | None,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float | Tensor,
    lmbda: float,
) -> Tensor:
    """Solves ``x[t] += decay[t] * x[t + 1]`` on any device, in log2(time) rounds."""
    # Some accelerators have no float64, and most are slow in it, so they use it only if given it.
    given = [each.dtype for each in (reward, value, next_value) if each is not None]
    wide = torch.float64 if reward.is_cpu or torch.float64 in given else torch.float32
    gamma = torch.as_tensor(gamma, dtype=wide, device=reward.device)
    goes_on = ~(done | terminated)
    goes_on[..., -1:, :] = False
    decay = gamma * lmbda * goes_on
    bootstrap = next_value.to(wide).masked_fill(terminated, 0)
    if value is None:
        x = reward + (gamma - decay) * bootstrap
    else:
        x = reward + gamma * bootstrap - value
    reach = 1
    while reach < reward.shape[-2]:
        # What rolls round from the row's start is multiplied by a decay that has reached 0.
        x = x + torch.where(decay > 0, decay * x.roll(-reach, -2), 0)
        decay = decay * decay.roll(-reach, -2)
        reach *= 2
    return x


def _check(
    reward: Tensor,
    gamma: float | Tensor,
    lmbda: float,
    values: dict[str, Tensor],
    flags: dict[str, Tensor],
) -> torch.dtype:
    """Checks the arguments, and returns the dtype of the result."""
    dtype = torch.bool
    for name, tensor in {"reward": reward, **values, **flags}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.shape != reward.shape or tensor.device != reward.device:
            raise ValueError(
                f"{name} is {list(tensor.shape)} on {tensor.device}, but reward is "
                f"{list(reward.shape)} on {reward.device}. Give them one shape and one device."
            )
        if name in flags and tensor.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, not {tensor.dtype}. Pass {name}.bool().")
        dtype = torch.promote_types(dtype, tensor.dtype)
    extremes = [gamma]
    if isinstance(gamma, Tensor):
        sizes = zip(reversed(gamma.shape), reversed(reward.shape), strict=False)
        if gamma.ndim > reward.ndim or any(own not in (1, full) for own, full in sizes):
            raise ValueError(
                f"gamma is {list(gamma.shape)}, but reward is {list(reward.shape)}. "
                "Give a number, or a tensor that expands to the reward's shape."
            )
        readable = gamma.numel() and not torch.compiler.is_compiling()
        extremes = [end.item() for end in gamma.aminmax()] if readable else []
    for name, number in [("lmbda", lmbda)] + [("gamma", end) for end in extremes]:
        if getattr(number, "shape", ()) or not 0 <= number <= 1:
            raise ValueError(f"{name} must be a number from 0 to 1, not {number!r}.")
    return dtype if dtype.is_floating_point else torch.float32
