"""From a rollout's steps to what rewards, losses and views read."""

from abc import ABCMeta
from itertools import pairwise

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from workbench.chat.history import ChatHistory
from workbench.chat.ragged import Key, column, has, values
from workbench.chat.transcript import VIEWS

# What is known for each sampled token, and the name under which an episode has it.
_PER_TOKEN: dict[str, tuple[Key, torch.dtype]] = {
    "entropy": (("entropy", "response"), torch.float32),
    "ref_log_probs": (("next", "ref_log_probs"), torch.float32),
    "branch": (("branch", "response"), torch.int64),
}
TURN_KEYS = ("turn_rewards", "turn_starts", "turn_ends")


class _KnownByKeys(ABCMeta):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, TensorDictBase) and has(value, "turns")


class Episodes(TensorDict, metaclass=_KnownByKeys):
    """A TensorDict with one row for each episode, as :func:`episodes` returns it.

    Like a protocol, this class describes its instances and does not make them. ``isinstance`` is
    true of any TensorDict with ``turns``, so episodes stay ``Episodes`` when they are indexed,
    concatenated, pickled or drawn from a buffer. A row has these keys:

    - ``(view, "full")``: the whole episode as ``history``, ``text``, ``tokens``, ``masks``,
      ``log_probs`` and ``offsets``, and any ``entropy``, ``ref_log_probs`` and ``branch``.
    - ``turns``: the number of replies.
    - ``turn_rewards``: a reward for each turn, which is NaN if the turn was not scored.
    - ``turn_starts`` and ``turn_ends``: turn ``t`` sampled ``tokens[starts[t] : ends[t]]``.
    - ``reward`` and ``("rewards", name)``: the sum over turns, or NaN if none was scored.
    - ``response`` (the last reply), ``row``, ``group``, ``policy_version`` (the oldest among the
      turns) and ``truncated``.
    """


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


def episodes(rollout: TensorDictBase) -> Episodes:
    """One row for each episode of a chat rollout, in which every sampled token appears once.

    Args:
        rollout: ``[episodes, turns]`` from ``ChatEnv.rollout``, or ``[episodes]`` from one step.
            Episodes are returned as they are.
    """
    if not isinstance(rollout, TensorDictBase):
        raise TypeError(
            f"Expected a rollout, which is a TensorDict, not {rollout!r:.80}. "
            "Pass what env.rollout(policy=policy) or run.rollout(step) returns."
        )
    if isinstance(rollout, Episodes):
        return rollout
    if not rollout.batch_size.numel() or not has(rollout, ("tokens", "full")):
        raise ValueError(
            "This is no chat rollout: it has no rows with ('tokens', 'full'). Pass a rollout of a "
            "ChatEnv, or what a language-model policy returns."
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
    # Each episode's steps, as places in the flattened rollout.
    taken = [range(row * steps, row * steps + n) for row, n in enumerate(turns.tolist())]
    last = [own[-1] for own in taken]
    lengths = [len(tokens) for tokens in values(rollout, ("tokens", "full"))]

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
    for name, (key, dtype) in _PER_TOKEN.items():
        if has(rollout, key):
            out.set((name, "full"), column(_aligned(values(rollout, key), lengths, taken, dtype)))
    out["reward"] = total(("next", "reward"))
    for name in rollout.get(("next", "rewards"), {}).keys():  # noqa: SIM118
        out["rewards", name] = total(("next", "rewards", name))
    for name in rollout.get(("next", "reasons"), {}).keys():  # noqa: SIM118
        out.set(("reasons", name), at_end(values(rollout, ("next", "reasons", name))))
    out["group"] = grid("group", 0)[:, 0].clone()
    out["policy_version"] = grid("policy_version", 0).amin(1)
    # A rollout that `max_steps` stopped leaves episodes that are neither terminated nor truncated.
    out["truncated"] = ~grid(("next", "terminated"), True).flatten()[last]
    if not has(rollout, "next") and has(rollout, "stop_reason"):
        reasons = values(rollout, "stop_reason")
        out["truncated"] = torch.tensor([reasons[i] == "length" for i in last])
    out["turns"] = turns
    if has(out, ("masks", "full")):
        rewards = grid(("next", "reward"), torch.nan).flatten()
        records = [
            turn_record(mask, rewards[own.start : own.stop], [lengths[step] for step in own])
            for mask, own in zip(values(out, ("masks", "full")), taken, strict=True)
        ]
        for key, cells in zip(TURN_KEYS, zip(*records, strict=True), strict=True):
            out.set(key, column(cells))
    return out


def turn_rewards(batch: TensorDictBase) -> list[Tensor]:
    """For each episode of a rollout or of its episodes, a tensor with a reward for each turn.

    A turn that was not scored has NaN. These are the rewards that the env gave, so they do not
    follow a later change to ``batch["reward"]``.
    """
    batch = episodes(batch)
    if has(batch, "turn_rewards"):
        rewards = values(batch, "turn_rewards")
    else:
        rewards = [total.reshape(1) for total in values(batch, "reward")]
    for row, (own, turns) in enumerate(zip(rewards, values(batch, "turns"), strict=True)):
        if len(own) != turns:
            raise ValueError(
                f"Episode {row} has {int(turns)} turns, but only the sum of their rewards was "
                "kept, as in episodes that workbench 0.1.0 stored. Use batch['reward'] for these "
                "episodes, or sample new ones."
            )
    return [own.clone() for own in rewards]


def turn_record(mask: Tensor, rewards: Tensor, ends: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """One episode's values under ``TURN_KEYS``, given its length after each turn's reply."""
    sampled = torch.as_tensor(mask).tolist()
    starts = [
        next((token for token in range(after, end) if sampled[token]), end)
        for after, end in pairwise([0, *ends])
    ]
    return rewards.clone(), torch.tensor(starts).long(), torch.tensor(ends).long()


def _has_time(rollout: TensorDictBase) -> bool:
    """Whether the last dimension is turns. ``rollout[i]`` is one episode, not a batch of steps."""
    if rollout.ndim != 1 or not (has(rollout, "valid") and has(rollout, "turn")):
        return rollout.ndim > 1
    valid = rollout["valid"]
    turn = rollout["turn"][valid]
    return torch.equal(turn, torch.arange(len(turn))) and len(rollout["group"].unique()) == 1


def _aligned(
    cells: list[Tensor | None], lengths: list[int], taken: list[range], dtype: torch.dtype
) -> list[Tensor]:
    """Each turn's values for its response, at their places among the episode's tokens."""
    rows = [torch.zeros(lengths[own[-1]], dtype=dtype) for own in taken]
    for row, own in zip(rows, taken, strict=True):
        for step in own:
            if (cell := cells[step]) is not None:
                row[lengths[step] - len(cell) : lengths[step]] = cell
    return rows
