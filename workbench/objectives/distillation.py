"""On-policy distillation: the exact KL to a teacher, at the tokens that the student sampled."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol, cast, runtime_checkable

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from workbench.chat.interfaces import Trainable
from workbench.chat.predictions import Measure, Predictions
from workbench.chat.ragged import column, values
from workbench.chat.rollouts import episodes

Direction = Literal["reverse", "forward"]

# Logits of each model that are held at once.
_CHUNK = 2**22


@runtime_checkable
class Predictor(Trainable, Protocol):
    """A model that gives its whole distributions, as a ``TransformersWrapper`` does."""

    def measure(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], function: Measure
    ) -> list[Tensor]:
        """A function of each masked token's distribution, and 0 for the other tokens."""


def exact_kl(student: Tensor, teacher: Tensor, direction: Direction = "reverse") -> Tensor:
    """The KL divergence between the softmaxes of two sets of logits ``[..., vocabulary]``.

    ``"reverse"`` is ``Σ student × log(student / teacher)``, and ``"forward"`` swaps the two. If one
    model pads its vocabulary further, both distributions are over the ids that they share.
    """
    words = min(student.shape[-1], teacher.shape[-1])
    dtype = torch.promote_types(student.dtype, torch.float32)
    both = [logits[..., :words].log_softmax(-1, dtype=dtype) for logits in (student, teacher)]
    p, q = both if direction == "reverse" else reversed(both)
    p = p.clamp(min=-60)  # This keeps out 0 × -inf, and subnormal numbers, which are slow.
    return (p.exp() * (p - q.clamp(min=-1e4))).sum(-1)


class DistillLoss:
    """The mean over a batch's sampled tokens of the KL between a policy and a teacher.

    This is on-policy distillation, as in Agarwal et al. (2023). The teacher reads the policy's own
    token ids, both are taken at the policy's temperature, and the sampled tokens count as data.

    Args:
        policy: The student.
        teacher: A ``TransformersWrapper`` with the same tokenizer. It is never changed.
        direction: ``"reverse"`` for ``KL(policy ‖ teacher)``, or ``"forward"``.
    """

    def __init__(
        self, policy: Predictor, teacher: Predictor, direction: Direction = "reverse"
    ) -> None:
        for name, model in (("policy", policy), ("teacher", teacher)):
            if not isinstance(model, Predictor):
                raise TypeError(
                    f"The exact KL needs a {name}'s whole distributions. Load it with "
                    f"wb.TransformersWrapper.from_pretrained, in place of {model!r:.80}."
                )
        if teacher.model is policy.model:
            raise ValueError("The teacher is the policy itself. Load another model to learn from.")
        if teacher.format.tokenizer.get_vocab() != policy.format.tokenizer.get_vocab():
            raise ValueError(
                "The teacher has another tokenizer than the policy, so their distributions cannot "
                "be compared. Use a teacher of the same family, or SFT on the teacher's replies."
            )
        if direction not in ("reverse", "forward"):
            raise ValueError(f"direction must be 'reverse' or 'forward', not {direction!r}.")
        self.policy, self.teacher, self.direction = policy, teacher, direction
        self._words = len(cast(Any, teacher.model).get_input_embeddings().weight)

    def __call__(self, batch: TensorDictBase) -> Tensor:
        """The loss, with the graph of the whole batch. ``backward`` needs less memory."""
        return sum((part for part, _ in self._parts(batch)), torch.zeros(()))

    def backward(self, batch: TensorDictBase, weight: float = 1.0) -> dict[str, float]:
        """Add ``weight`` times the loss's gradient to the policy's, one micro-batch at a time.

        Episodes get each token's KL as ``("teacher_kl", "full")``. Returns ``loss``, unweighted.
        """
        batch, loss, found = episodes(batch), 0.0, []
        with self.policy.accumulating():
            for part, divergences in self._parts(batch):
                (weight * part).backward()
                loss += part.item()
                found.append(divergences)
        batch["teacher_kl", "full"] = column(_in_order(batch, found))
        return {"loss": loss}

    @torch.no_grad()
    def per_token(self, batch: TensorDictBase) -> list[Tensor]:
        """For each episode, the KL at each sampled token, and 0 at the others."""
        return _in_order(episodes(batch), [each for _, each in self._parts(batch)])

    def _parts(self, batch: TensorDictBase) -> Iterator[tuple[Tensor, dict[int, Tensor]]]:
        """Each micro-batch's share of the loss, and the KL at each token of its rows."""
        tokens = values(batch := episodes(batch), ("tokens", "full"))
        # The teacher cannot read on past a padding id that only the policy has.
        pairs = zip(tokens, values(batch, ("masks", "full")), strict=True)
        masks = [mask & ((row >= self._words).cumsum(0) == 0) for row, mask in pairs]
        count = sum(int(mask.sum()) for mask in masks)
        live = [row for row, mask in enumerate(masks) if mask.any()]
        for numbers in self.policy.micro_batches([tokens[row] for row in live]):
            rows = [live[number] for number in numbers]
            part = [tokens[row] for row in rows], [masks[row] for row in rows]
            divergences = self.policy.measure(*part, self._chunked_kl)
            plain = {row: own.detach().cpu() for row, own in zip(rows, divergences, strict=True)}
            yield torch.cat(divergences).sum() / count, plain

    def _chunked_kl(
        self, tokens: Sequence[Tensor], masks: Sequence[Tensor], student: Predictions
    ) -> Tensor:
        """``exact_kl`` for a few prefixes at a time. The backward pass makes their logits again."""
        teacher, temperature = self._ask_teacher(tokens, masks), self.policy.temperature or 1.0

        def divergence(own: Tensor, theirs: Tensor) -> Tensor:
            both = student.head(own), teacher.head(theirs).to(own.device)
            ours, target = (logits.float() / temperature for logits in both)
            return exact_kl(ours, target, self.direction)

        # Tokens that share a state have the same prefix, so any one of them can stand for all.
        rows = teacher.rows.new_zeros(len(student.states))
        rows = rows.scatter_reduce(0, student.rows.to(rows.device), teacher.rows, "amax")
        size = max(64, _CHUNK // self._words)
        chunks = zip(student.states.split(size), teacher.states[rows].split(size), strict=True)
        found = [checkpoint(divergence, *pair, use_reentrant=False) for pair in chunks]
        return torch.cat(found).index_select(0, student.rows)

    @torch.no_grad()
    def _ask_teacher(self, tokens: Sequence[Tensor], masks: Sequence[Tensor]) -> Predictions:
        """The teacher's predictions, joined from the passes that its own token budget allows."""
        parts: list[Predictions] = []

        def keep(tokens: Sequence[Tensor], masks: Sequence[Tensor], part: Predictions) -> Tensor:
            earlier = sum(len(each.states) for each in parts)
            parts.append(part)
            return earlier + part.rows

        rows = torch.cat(self.teacher.measure(tokens, masks, keep))[torch.cat([*masks])]
        states = torch.cat([part.states for part in parts])
        return Predictions(states, rows, torch.no_grad()(parts[0].head))


def _in_order(batch: TensorDictBase, parts: list[dict[int, Tensor]]) -> list[Tensor]:
    """The micro-batches' values for each episode, with zeros for one that none of them had."""
    found = {row: own for part in parts for row, own in part.items()}
    tokens = values(batch, ("tokens", "full"))
    return [found.get(row, torch.zeros(len(ids))) for row, ids in enumerate(tokens)]
