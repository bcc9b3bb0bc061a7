"""A reward term that keeps the policy near a reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.chat.interfaces import Scorer
from workbench.chat.ragged import column, values
from workbench.envs.acting import Tempered, tokenizer_of
from workbench.envs.base import EnvBase
from workbench.envs.graph.terms import RewardTerm
from workbench.envs.graph.view import View
from workbench.envs.records import Key
from workbench.objectives.kl import ESTIMATORS


class KLRewardTransform(RewardTerm):
    """Subtracts `coef` times the KL from a reference, summed over an episode's sampled tokens.

    The KL itself is logged as `("next", "rewards", name)` at the episode's last step. Each step
    also gets `("next", "ref_log_probs")`, aligned with its response. The reference is scored at
    the sampling policy's temperature. This is a shaping term: an episode that nothing else scored
    stays unscored.

    Args:
        reference: A frozen policy, such as `policy.reference()`.
        coef: The penalty for one nat. With 0, the KL is only logged.
        estimator: `"k1"`, `"k2"` or `"k3"`.
        name: The term's name.
        resources: What it needs alone, besides the reference's model.
    """

    at_episode_end = True

    def __init__(
        self,
        reference: Scorer,
        coef: float = 0.05,
        estimator: str = "k1",
        name: str = "kl",
        *,
        resources: Sequence[object] = (),
    ) -> None:
        if not isinstance(reference, Scorer):
            raise TypeError(
                f"The reference must be a policy, such as policy.reference(), not a "
                f"{type(reference).__name__}. Wrap a bare model in wb.TransformersWrapper."
            )
        if estimator not in ESTIMATORS:
            raise ValueError(f"estimator must be one of {list(ESTIMATORS)}, not {estimator!r}.")
        if not isinstance(coef, int | float) or not 0 <= coef < math.inf:
            raise ValueError(f"coef must be a finite number of at least 0, not {coef!r}.")
        super().__init__({name: -coef}, shaping=True)
        self.reference, self.estimator = reference, estimator
        self.resources = [getattr(reference, "model", reference), *resources]
        self.in_keys = ["done"]
        self._policy: Tempered | None = None
        self._vocabulary_checked: Any = None

    @property
    def coef(self) -> float:
        """The penalty for one nat. It may be changed between steps."""
        return -next(iter(self.weights.values()))

    @coef.setter
    def coef(self, value: float) -> None:
        self.weights = dict.fromkeys(self.weights, -value)

    @property
    def _total_key(self) -> Key:
        # Turns before the last are not scored, so their KL is carried to the end.
        return ("kl_so_far", next(iter(self.weights)))

    @property
    def root_keys(self) -> list[Key]:  # type: ignore[override]
        return [("tokens", "full"), ("log_probs", "response"), self._total_key]

    @property
    def out_keys(self) -> list[Key]:  # type: ignore[override]
        return [*self.term_keys, self._total_key, "ref_log_probs"]

    def bind(self, env: EnvBase, policy: object) -> None:
        if policy is self.reference:
            raise ValueError(
                "The reference is the policy itself, so the KL would always be 0. "
                "Pass a frozen copy: KLRewardTransform(policy.reference())."
            )
        if not isinstance(policy, Tempered):  # A function around the policy that was bound.
            return
        self._policy = policy
        ours, theirs = tokenizer_of(policy), tokenizer_of(self.reference)
        if ours is None or theirs is None or ours is theirs or ours is self._vocabulary_checked:
            return
        if ours.get_vocab() != theirs.get_vocab():
            raise ValueError(
                "The reference and the policy have different vocabularies, so one cannot "
                "score the other's tokens. Use a reference with the policy's tokenizer."
            )
        self._vocabulary_checked = ours

    def reset(self, td: View, rows: Tensor | None) -> None:
        td[self._total_key] = torch.zeros(*td.batch_size, 1)

    @torch.no_grad()
    def step(self, root: View, td: View) -> None:
        step = root.to_tensordict()
        tokens, sampled = values(step, ("tokens", "full")), values(step, ("log_probs", "response"))
        starts = [len(row) - len(reply) for row, reply in zip(tokens, sampled, strict=True)]
        masks = [torch.arange(len(row)) >= at for row, at in zip(tokens, starts, strict=True)]
        temperature = None if self._policy is None else self._policy.temperature
        scored = self.reference.log_probs(tokens, masks, temperature=temperature)
        references = [row[at:].float().cpu() for row, at in zip(scored, starts, strict=True)]
        estimate = ESTIMATORS[self.estimator]
        kl = torch.stack([estimate(*pair).sum() for pair in zip(sampled, references, strict=True)])
        if self.coef != 0 and not kl.isfinite().all():
            row = int((~kl.isfinite()).nonzero()[0])
            raise ValueError(f"the KL of row {row} is {kl[row]}. Check the reference's weights")
        total = root.get(self._total_key, 0) + kl.reshape(*td.batch_size, 1)
        td[self._total_key] = total
        td[self.term_keys[0]] = total.masked_fill(~td["done"], torch.nan)
        td["ref_log_probs"] = column(references, td.batch_size)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_policy": None}  # A copy is bound to a policy of its own.
