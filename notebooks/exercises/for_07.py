"""Solutions and hints for *Write your own objective*."""

import torch

import workbench as wb
from workbench.course import Exercise


def capped_push(log_probs, old_log_probs, advantages, mask):
    weight = (log_probs - old_log_probs).exp().clamp(max=2).detach()
    return -weight * advantages * log_probs * mask


def _push(answer, *case):
    ratios, advantages, mask = (torch.tensor([row]) for row in case)
    old = torch.full_like(ratios, -2.0)
    new = (old + ratios.log()).requires_grad_()
    loss = answer(new, old, advantages, mask)
    if loss.shape != new.shape:
        raise ValueError(
            f"Return a loss for each token, {list(new.shape)}, not {list(loss.shape)}."
        )
    return -torch.autograd.grad(loss.sum(), new)[0][0]


CAPPED_PUSH = Exercise(
    capped_push,
    lesson="This is CISPO with a cap of 2. Only a loss's gradient matters, and its value does not.",
    cases={
        "At a ratio of 1 the push is the advantage, and it must reach log_probs.": (
            [1.0, 1.0],
            [1.0, -0.5],
            [True, True],
        ),
        "Below the cap, the push is the ratio times the advantage, with no lower limit.": (
            [0.25, 1.5],
            [1.0, -1.0],
            [True, True],
        ),
        "Past the cap, the push stays at twice the advantage.": (
            [3.0, 3.0],
            [1.0, -1.0],
            [True, True],
        ),
        "A token outside the mask must get no push.": ([1.0, 1.5], [1.0, 1.0], [True, False]),
    },
    mistakes={
        "Past the cap your push is 0, as a clamp passes no gradient. Make the capped ratio a fixed "
        "weight on something that still has one.": (
            lambda new, old, a, mask: -(new - old).exp().clamp(max=2) * a * mask
        ),
        "The gradient flows through your weight as well as through the log-prob. Detach the "
        "weight.": lambda new, old, a, mask: -(new - old).exp().clamp(max=2) * a * new * mask,
        "You push the wrong way. A loss is minimised.": lambda *inputs: -capped_push(*inputs),
    },
    observe=_push,
    observed="push",
)


def by_root(mask):
    weights = mask / mask.sum(1, keepdim=True).clamp(min=1).sqrt()
    return weights / weights.sum()


def _mask(*lengths):
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


BY_ROOT = Exercise(
    by_root,
    lesson="Train with it as wb.Objective(aggregation=by_root).",
    cases={
        "Return a weight for each token, with 0 outside the mask. The reply of four tokens counts "
        "twice as much as the reply of one.": (_mask(1, 4),),
        "A row with no tokens gets zeros. Do not divide by its length.": (_mask(2, 0, 3),),
    },
    mistakes={
        "Every token has the same weight, so a reply counts by its length, and not by the root.": (
            wb.aggregations.by_token
        ),
        "Every reply counts the same, whatever its length.": wb.aggregations.by_sequence,
        "Each token has the weight that its whole reply should have. Share it among them.": (
            lambda mask: (weights := mask * mask.sum(1, keepdim=True).sqrt()) / weights.sum()
        ),
        "The proportions are right, but the batch's weights must add up to 1.": (
            lambda mask: mask / mask.sum(1, keepdim=True).clamp(min=1).sqrt()
        ),
    },
)
