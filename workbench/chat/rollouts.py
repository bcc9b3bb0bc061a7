"""From a rollout's steps to what rewards, losses and views read."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.chat.history import ChatHistory
from workbench.chat.ragged import Key, column, has, values
from workbench.chat.transcript import VIEWS

# What is known for each sampled token, and the name under which an episode has it.
_PER_TOKEN: dict[str, Key] = {
    "entropy": ("entropy", "response"),
    "ref_log_probs": ("next", "ref_log_probs"),
}

Episodes = TensorDict


def replies(td: TensorDictBase) -> list[str]:
    """Each row's reply as a user would read it, with no stop token, in a flat list.

    Reasoning is in ``<think>`` tags, even where it was the prompt that opened them.
    """
    if has(td, "response"):
        return values(td, "response")
    if has(td, ("history", "response")):
        return [history[-1].text for history in values(td, ("history", "response"))]
    keys: list[Key] = [("text", "response"), ("offsets", "response"), "stop_reason"]
    return [
        text if reason != "stop" else text[: int(ends[-2])] if len(ends) > 1 else ""
        for text, ends, reason in zip(*(values(td, key) for key in keys), strict=True)
    ]


def episodes(rollout: TensorDictBase) -> TensorDict:
    """One row for each episode of a chat rollout, in which every sampled token appears once.

    Args:
        rollout: ``[episodes, turns]`` from ``ChatEnv.rollout``, or ``[episodes]`` from one step.
            Episodes are returned as they are.

    Returns:
        ``[episodes]``, with ``(view, "full")`` for history, text, tokens, masks, log_probs and
        offsets, and for entropy and ref_log_probs where they were recorded; ``response`` (the last
        reply) and ``row``; and the tensors ``reward`` (summed over turns, NaN if none was scored),
        ``("rewards", name)``, ``group``, ``policy_version`` (the oldest), ``truncated`` and
        ``turns``.
    """
    if not isinstance(rollout, TensorDictBase):
        raise TypeError(f"Expected a rollout, which is a TensorDict, not {rollout!r:.80}.")
    if has(rollout, "turns"):
        return rollout
    if not has(rollout, ("tokens", "full")):
        raise ValueError(
            "This is no chat rollout: it has no ('tokens', 'full'). Pass what "
            "ChatEnv.rollout(policy=...) returned."
        )
    steps = rollout.shape[-1] if _has_time(rollout) else 1
    size = rollout.batch_size.numel() // steps

    def grid(key: Key, default: float) -> Tensor:
        value = rollout.get(key, None)
        return torch.full((size, steps), default) if value is None else value.reshape(size, steps)

    valid = grid("valid", True)
    if not valid.any(1).all():
        raise ValueError(
            "Some rows hold only the padding after their episode's end. Pass the whole rollout, "
            "or the steps rollout[:, t][rollout['valid'][:, t]]."
        )
    mixed = steps == 1 and has(rollout, "valid") and len(grid("turn", 0).unique()) > 1
    if mixed and not grid(("next", "done"), True).all():
        raise ValueError(
            "These rows are different turns of episodes, as in a flattened rollout, so a token "
            "would be trained once for each turn. Call wb.episodes(rollout) before you reshape it."
        )
    turns = valid.sum(1)
    last = (torch.arange(size) * steps + turns - 1).tolist()

    def at_end(cells: list) -> object:
        return column(cells[i] for i in last)

    def total(key: Key) -> Tensor:
        rewards = grid(key, torch.nan).masked_fill(~valid, torch.nan)
        return rewards.nansum(1).masked_fill(rewards.isnan().all(1), torch.nan)

    out = TensorDict(batch_size=[size])
    if has(rollout, ("history", "full")):
        out["history"] = ChatHistory(batch_size=[size])
    keys: list[Key] = [(view, "full") for view in VIEWS]
    for key in (*keys, "row"):
        if has(rollout, key):
            out.set(key, at_end(values(rollout, key)))
    out.set("response", at_end(replies(rollout)))
    for name, key in _PER_TOKEN.items():
        if has(rollout, key):
            out.set((name, "full"), column(_aligned(rollout, key, last, steps)))
    out["reward"] = total(("next", "reward"))
    for name in rollout.get(("next", "rewards"), {}).keys():  # noqa: SIM118
        out["rewards", name] = total(("next", "rewards", name))
    out["group"] = grid("group", 0)[:, 0].clone()
    out["policy_version"] = grid("policy_version", 0).amin(1)
    # A rollout that `max_steps` stopped leaves episodes that are neither terminated nor truncated.
    out["truncated"] = ~grid(("next", "terminated"), True).flatten()[last]
    if not has(rollout, "next") and has(rollout, "stop_reason"):
        reasons = values(rollout, "stop_reason")
        out["truncated"] = torch.tensor([reasons[i] == "length" for i in last])
    out["turns"] = turns
    return out


def _has_time(rollout: TensorDictBase) -> bool:
    """Whether the last dimension is turns. ``rollout[i]`` is one episode, not a batch of steps."""
    if rollout.ndim != 1 or not (has(rollout, "valid") and has(rollout, "turn")):
        return rollout.ndim > 1
    valid = rollout["valid"]
    turn = rollout["turn"][valid]
    return torch.equal(turn, torch.arange(len(turn))) and len(rollout["group"].unique()) == 1


def _aligned(rollout: TensorDictBase, key: Key, last: list[int], steps: int) -> list[Tensor]:
    """Each turn's values for its response, at their places among the episode's tokens."""
    tokens, cells = values(rollout, ("tokens", "full")), values(rollout, key)
    rows = []
    for end in last:
        row = torch.zeros(len(tokens[end]))
        for step in range(end - end % steps, end + 1):
            if cells[step] is not None:
                row[len(tokens[step]) - len(cells[step]) : len(tokens[step])] = cells[step]
        rows.append(row)
    return rows
