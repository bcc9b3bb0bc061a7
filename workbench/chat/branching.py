"""Tree rollouts, in which the episodes of a group share their first tokens and branch later."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import count
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from workbench._base.arguments import as_count
from workbench.chat.interfaces import Sample
from workbench.chat.policy import ChatPolicy, sampling_with
from workbench.chat.ragged import column, has, values


def branched(
    policy: ChatPolicy, at: str = "turns", width: int = 2, entropy: float = 1.0
) -> ChatPolicy:
    """A policy for ``env.rollout`` that samples each group as a tree.

    A group starts as ``width`` branches, whose rows all get one and the same sample. At each fork
    a branch's rows are divided among ``width`` new branches, until every row is on its own.

    Whether to fork at a token is decided before that token is looked at, so each row is still a
    sample of the policy. A branch's weight is therefore its number of rows, and any mean over
    rows is unbiased. The rollout's ``("branch", "response")`` numbers the branch of each token.

    Args:
        policy: The policy that samples, with its own settings.
        at: Fork at each of the ``"turns"``, or at uncertain ``"tokens"``.
        width: The number of branches at each fork.
        entropy: A token is uncertain if its distribution has at least this entropy, in nats.
    """
    if at not in ("turns", "tokens"):
        raise ValueError(f"A rollout can branch at 'turns' or 'tokens', not at {at!r}.")
    if not 0 <= entropy < torch.inf:
        raise ValueError(f"entropy must be 0 or more, not {entropy}.")
    if not isinstance(policy, ChatPolicy) or type(policy).__call__ is not ChatPolicy.__call__:
        raise TypeError(
            f"Branching needs a ChatPolicy with no __call__ of its own, not {policy!r:.80}. "
            "Put what the policy does differently in its sample method."
        )
    return Branched(policy, as_count(width, "width", 2), entropy if at == "tokens" else None)


class _Branch(NamedTuple):
    """Rows that share their next sample, and the part of this turn's reply that they have."""

    rows: list[int]
    head: Sample = Sample(torch.zeros(0).long(), torch.zeros(0), "length", torch.zeros(0))
    numbers: tuple[int, ...] = ()
    is_new: bool = True


class Branched(ChatPolicy):
    """Shares every setting with ``policy``. With no ``threshold`` of entropy, it forks at turns."""

    def __init__(self, policy: ChatPolicy, width: int, threshold: float | None) -> None:
        self._policy, self._width, self._threshold = policy, width, threshold
        self._numbers = count(1)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_policy"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._policy, name, value)

    @property
    def generator(self) -> torch.Generator | None:  # type: ignore[override]
        return self._policy.generator

    def sample(self, prompts: Any, max_new_tokens: Any, sampling: Any = None) -> list[Sample]:
        if sampling is None:
            return self._policy.sample(prompts, max_new_tokens)
        with sampling_with(self._policy, sampling) as policy:
            return policy.sample(prompts, max_new_tokens)

    def log_probs(self, *arguments: Any, **options: Any) -> list[Tensor]:
        return self._policy.log_probs(*arguments, **options)

    def session(self) -> AbstractContextManager[Any]:
        return self._policy.session()

    def _sample_step(
        self, td: TensorDictBase, prompts: Sequence[Tensor], limits: Sequence[int]
    ) -> list[Sample]:
        branches = self._branches(td, prompts)
        done: dict[int, tuple[Sample, Tensor]] = {}
        while branches:
            starts = [torch.cat([prompts[b.rows[0]], b.head.tokens]) for b in branches]
            room = [limits[b.rows[0]] - len(b.head.tokens) for b in branches]
            sampled, branches = branches, []
            for branch, tail in zip(sampled, self.sample(starts, room), strict=True):
                rows, reply = branch.rows, _joined(branch.head, tail)
                numbers = branch.numbers + (next(self._numbers),) * len(tail.tokens)
                # One part of the rows keeps what was sampled, and the others sample again.
                for fork in self._uncertain(reply, len(branch.numbers) + branch.is_new):
                    rows, *others = self._divided(rows)
                    branches += [_Branch(own, _cut(reply, fork), numbers[:fork]) for own in others]
                done |= {row: (reply, torch.tensor(numbers)) for row in rows}
        replies, labels = zip(*(done[row] for row in range(len(prompts))), strict=True)
        td.set(("branch", "response"), column(labels, td.batch_size))
        return list(replies)

    def _branches(self, td: TensorDictBase, prompts: Sequence[Tensor]) -> list[_Branch]:
        """Rows stay together if they shared their last reply, and the env answered them alike."""
        if not has(td, "group") or not has(td, "turn"):
            raise ValueError("Branching needs an env's groups. Use env.rollout(policy=...).")
        last = values(td, ("branch", "response")) if has(td, ("branch", "response")) else None
        together: dict[tuple[Any, ...], list[int]] = defaultdict(list)
        groups, turns = td["group"].flatten().tolist(), td["turn"].flatten().tolist()
        for row, prompt in enumerate(prompts):
            # A row whose last reply came from another policy is on its own.
            number = 0 if turns[row] == 0 else int(last[row][-1]) if last else -1 - row
            together[number, groups[row], tuple(prompt.tolist())].append(row)
        if len({key[:2] for key in together}) < len(together):
            warnings.warn(
                "The env is not repeatable: rows with the same prompt or seed, and the same "
                "replies, were told different things. They go on as separate branches, which adds "
                "no bias but shares fewer tokens. Let the seed or row decide all that is random.",
                stacklevel=1,
            )
        branches: list[_Branch] = []
        for (number, *_), rows in together.items():
            if number == 0 or self._threshold is None:
                branches += map(_Branch, self._divided(rows))
            else:
                branches.append(_Branch(rows, is_new=False))
        return branches

    def _divided(self, rows: list[int]) -> list[list[int]]:
        return [part.tolist() for part in torch.tensor(rows).tensor_split(self._width) if len(part)]

    def _uncertain(self, reply: Sample, start: int) -> list[int]:
        """Where to fork. A token's entropy depends only on the tokens before it."""
        if self._threshold is None:
            return []
        if reply.entropy is None:
            raise ValueError(
                "Branching at tokens needs their entropy, which this sampler does not give. "
                "Sample with a TransformersWrapper, or branch at turns."
            )
        return (start + (reply.entropy[start:] >= self._threshold).nonzero()[:, 0]).tolist()


def _cut(reply: Sample, length: int) -> Sample:
    entropy = None if reply.entropy is None else reply.entropy[:length]
    return Sample(reply.tokens[:length], reply.log_probs[:length], "length", entropy)


def _joined(head: Sample, tail: Sample) -> Sample:
    def both(name: str) -> Any:
        rest = getattr(tail, name)
        return None if rest is None else torch.cat([getattr(head, name), rest.cpu()])

    return Sample(both("tokens"), both("log_probs"), tail.stop_reason, both("entropy"))
