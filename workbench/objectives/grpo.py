"""The loss of the GRPO family, on episodes of tokens."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.chat.interfaces import Scorer, Trainable
from workbench.chat.ragged import column, values
from workbench.chat.rollouts import Episodes, episodes
from workbench.objectives.credit import check_groups, checked
from workbench.objectives.kl import ESTIMATORS
from workbench.objectives.presets import Objective


class GRPOLoss:
    """``Σ weight × (surrogate + kl × KL - entropy × H)`` over the tokens that were sampled.

    A batch is what ``wb.episodes`` returns, with ``advantage`` ``[rows]`` added, and with
    ``("ref_log_probs", "full")`` if there is a KL term. In place of ``advantage``, a call can
    take ``advantages`` for each token, as the functions of ``wb.credit`` return them.

    Args:
        policy: The policy to train.
        objective: An ``Objective``, or the name of a preset.
        kl: The weight of the KL divergence to the reference.
        kl_estimator: ``"k1"``, ``"k2"`` or ``"k3"``.
        entropy: The weight of the entropy bonus.
        importance_cap: For a sampler that differs from the policy. The ratio's denominator is
            then the policy's own log-probs before the update (``("old_log_probs", "full")``, or
            else the present ones), and each token is weighted by ``min(π_old / π_sampler, cap)``.
    """

    def __init__(
        self,
        policy: Trainable,
        objective: Objective | str = "grpo",
        *,
        kl: float = 0.0,
        kl_estimator: str = "k3",
        entropy: float = 0.0,
        importance_cap: float | None = None,
    ) -> None:
        if kl_estimator not in ESTIMATORS:
            raise ValueError(f"kl_estimator must be k1, k2 or k3, not {kl_estimator!r}.")
        if not 0 <= kl < torch.inf:
            raise ValueError(f"kl must be 0 or more, not {kl}.")
        if importance_cap is not None and not importance_cap >= 1:
            raise ValueError(f"importance_cap must be 1 or more, not {importance_cap}.")
        if isinstance(objective, str):
            objective = Objective.preset(objective, policy.max_new_tokens)
        self.policy = policy
        self.objective = objective
        self.kl = kl
        self.kl_estimator = kl_estimator
        self.entropy = entropy
        self.importance_cap = importance_cap

    def __call__(self, batch: TensorDict, advantages: Sequence[Tensor] | None = None) -> Tensor:
        """The loss, with the graph of the whole batch. ``backward`` needs less memory."""
        rows = self._rows(batch, advantages)
        return self._terms(rows, list(range(len(rows.tokens))))[0]

    def backward(
        self, batch: TensorDict, advantages: Sequence[Tensor] | None = None
    ) -> dict[str, float]:
        """Add the loss's gradient to the policy's, one micro-batch at a time.

        Rows that can give no gradient are not run, but they stay in the divisor.

        Returns:
            ``loss``; ``rows`` that were run; ``clipped``, the share of tokens with an advantage
            whose gradient the surrogate cut off; and ``logprob_gap``, the largest difference from
            the sampling log-probs among the rows of the policy's present version, if any was run.
        """
        rows = self._rows(batch, advantages)
        moves = (rows.advantages != 0).any(-1) | bool(self.kl or self.entropy)
        # A surrogate may have a term of its own. Try it a little away from the sampled values.
        moves |= (self._slopes(rows, slice(None), rows.sampled - 0.1, rows.sampled) != 0).any(-1)
        live = (moves & rows.mask.any(-1)).nonzero()[:, 0].tolist()
        pulled = rows.mask & (rows.advantages != 0)
        loss, clipped, gaps = 0.0, 0, []
        # A policy of the user's own need not have `accumulating`, which only allows shortcuts.
        with getattr(self.policy, "accumulating", nullcontext)():
            for numbers in self.policy.micro_batches([rows.tokens[row] for row in live]):
                chosen = [live[number] for number in numbers]
                part, log_probs, old = self._terms(rows, chosen)
                part.backward()
                loss += part.item()
                flat = self._slopes(rows, chosen, log_probs, old) == 0
                clipped += int((pulled[chosen] & flat).sum())
                fresh = rows.mask[chosen] & (rows.versions[chosen] == self.policy.version)[:, None]
                if fresh.any():
                    gaps.append((log_probs - rows.sampled[chosen])[fresh].abs().max().item())
        report = {"loss": loss, "rows": len(live), "clipped": clipped / max(int(pulled.sum()), 1)}
        return report | ({"logprob_gap": max(gaps)} if gaps else {})

    def _terms(self, rows: "_Rows", at: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        """These rows' part of the loss, with their detached log-probs and the ratio's base."""
        tokens, masks = [rows.tokens[row] for row in at], [rows.masks[row] for row in at]
        if self.entropy:
            scores, entropies = self.policy.log_probs_and_entropy(tokens, masks)
        else:
            scores = self.policy.log_probs(tokens, masks)
        log_probs, mask, old = rows.pack(scores, at), rows.mask[at], rows.sampled[at]

        correction: Tensor | float = 1.0
        if self.importance_cap is not None:
            old = log_probs.detach() if rows.old is None else rows.old[at]
            correction = (old - rows.sampled[at]).exp().clamp(max=self.importance_cap)
        losses = self.objective.surrogate(log_probs, old, rows.advantages[at], mask)
        if losses.shape != mask.shape:
            raise ValueError(
                f"The surrogate returned {list(losses.shape)}, but must give a loss for each "
                f"token, {list(mask.shape)}. Leave the sum or mean to the aggregation."
            )
        losses = losses * correction
        if self.kl and rows.reference is not None:
            divergence = ESTIMATORS[self.kl_estimator](log_probs, rows.reference[at])
            if self.kl_estimator == "k1":
                # Its own gradient has mean 0. Keep its value, with the score function's gradient.
                divergence = divergence.detach() * (1 + log_probs - log_probs.detach())
            losses = losses + self.kl * divergence
        if self.entropy:
            losses = losses - self.entropy * rows.pack(entropies, at)
        return (losses.where(mask, 0) * rows.weights[at]).sum(), log_probs.detach(), old

    def _slopes(
        self, rows: "_Rows", at: list[int] | slice, log_probs: Tensor, old: Tensor
    ) -> Tensor:
        """The surrogate's gradient at each token, which shows what any surrogate leaves out."""
        leaf = log_probs.clone().requires_grad_()
        losses = self.objective.surrogate(leaf, old, rows.advantages[at], rows.mask[at])
        return torch.autograd.grad(losses.sum(), leaf)[0].where(rows.mask[at], 0)

    def _rows(self, batch: TensorDict, advantages: Sequence[Tensor] | None) -> "_Rows":
        batch = episodes(batch)
        if advantages is None:
            check_groups(batch)
        rows = _Rows(batch, advantages, self.policy.device)
        if self.kl and rows.reference is None:
            raise KeyError(
                'A KL term needs ("ref_log_probs", "full"). Add it with '
                'wb.score(batch, policy.reference(), "ref_log_probs").'
            )
        if not rows.mask.any():
            warnings.warn("No token in this batch is trained, so the loss is 0.", stacklevel=3)
        rows.weights = (
            self.objective.aggregation(rows.mask).to(rows.mask.device).expand_as(rows.mask)
        )
        return rows


class _Rows:
    """A batch's sampled tokens, packed to the left of ``[rows, most sampled tokens]``."""

    weights: Tensor

    def __init__(
        self, batch: Episodes, advantages: Sequence[Tensor] | None, device: torch.device
    ) -> None:
        if advantages is None and "advantage" not in batch:
            raise KeyError(
                'The batch has no "advantage". With batch = wb.episodes(rollout), set '
                'batch["advantage"] = wb.group_advantages(batch["reward"], '
                'loss.objective.advantage, group=batch["group"]), or pass '
                "advantages=wb.credit.by_episode(batch)."
            )
        self.tokens = values(batch, ("tokens", "full"))
        # Copies, as autograd refuses tensors that were made in inference mode.
        self.masks = [mask.clone() for mask in values(batch, ("masks", "full"))]
        self.versions = batch["policy_version"].reshape(-1).to(device)
        counts = torch.tensor([int(mask.sum()) for mask in self.masks])
        self.mask = (torch.arange(int(counts.max())) < counts[:, None]).to(device)
        everything = range(len(self.tokens))
        if advantages is None:
            self.advantages = batch["advantage"].reshape(len(self.tokens), 1).to(device)
        else:
            packed = self.pack(checked(advantages, self.masks), everything)
            # One advantage for each row takes the same arithmetic, however it was given.
            is_level = (packed == packed[:, :1])[self.mask].all()
            self.advantages = packed[:, :1] if is_level else packed
        if not self.advantages.isfinite().all():
            raise ValueError("An advantage is NaN or infinite. Use 0 for a row that is not scored.")
        self.sampled = self.pack(values(batch, ("log_probs", "full")), everything)
        self.reference, self.old = (
            self.pack(values(batch, (key, "full")), everything) if key in batch else None
            for key in ("ref_log_probs", "old_log_probs")
        )

    def pack(self, tracks: Sequence[Tensor], at: Sequence[int]) -> Tensor:
        kept = [track[self.masks[row]] for track, row in zip(tracks, at, strict=True)]
        packed = pad_sequence(kept, batch_first=True).to(self.mask.device)
        return torch.nn.functional.pad(packed, (0, self.mask.shape[1] - packed.shape[1]))


@torch.no_grad()
def score(batch: Episodes, policy: Scorer, key: str, temperature: float | None = None) -> None:
    """Write a policy's log-probs of the episodes' sampled tokens to ``(key, "full")``."""
    tokens, masks = values(batch, ("tokens", "full")), values(batch, ("masks", "full"))
    scores = policy.log_probs(tokens, masks, temperature=temperature)
    batch[key, "full"] = column([row.cpu() for row in scores])
