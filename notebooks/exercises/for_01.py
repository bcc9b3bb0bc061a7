"""Solutions and hints for *GRPO in ten minutes*."""

import torch

import workbench as wb
from workbench.course import Exercise


def chance_of_signal(p, group_size):
    return 1 - p**group_size - (1 - p) ** group_size


CHANCE_OF_SIGNAL = Exercise(
    chance_of_signal,
    lesson="Questions that are very hard or very easy seldom teach anything, unless the groups "
    "are large.",
    cases={
        "Work out the chance of each way in which a group can have no spread.": (0.25, 4),
        "A model that is nearly always right has little to learn from, too.": (0.9, 8),
        "A group of one reply has nothing to be compared with.": (0.5, 1),
    },
    mistakes={
        "That is the chance of at least one right reply. A group that is all right has no spread "
        "either.": lambda p, n: 1 - (1 - p) ** n,
        "That is the chance of at least one wrong reply. A group that is all wrong has no spread "
        "either.": lambda p, n: 1 - p**n,
        "That is the chance that the group teaches nothing.": lambda p, n: p**n + (1 - p) ** n,
        "That is the chance of exactly one right reply. Any mix of right and wrong will do.": (
            lambda p, n: n * p * (1 - p) ** (n - 1)
        ),
    },
)


def leave_one_out(rewards):
    others = (rewards.sum(1, keepdim=True) - rewards) / (rewards.shape[1] - 1)
    return rewards - others


LEAVE_ONE_OUT = Exercise(
    leave_one_out,
    lesson='This is RLOO\'s advantage. Train with it by passing objective="rloo".',
    cases={
        "Each row is a group. Take a reply out of its row's sum, and keep the shape with "
        "keepdim=True.": (torch.tensor([[1.0, 0, 0], [1, 1, 0]]),),
        "Groups may have any size, and one with no spread gets zeros.": (
            torch.tensor([[0.5, 0.5, 0.5, 0.5], [2, 0, 1, 0]]),
        ),
    },
    mistakes={
        "Your mean includes the reply itself. Use only the others.": wb.advantages.mean_only,
        "That is GRPO's z-score. Leave the reply out of the mean, and do not divide by the "
        "spread.": wb.advantages.z_score,
        "You divide the others' sum by the group's size, but there is one fewer of them.": (
            lambda r: r - (r.sum(1, keepdim=True) - r) / r.shape[1]
        ),
        "You compare replies to different prompts. Keep to each row.": (
            lambda r: r - (r.sum() - r) / (r.numel() - 1)
        ),
        "You compare down the columns, but a group is a row.": lambda r: leave_one_out(r.T).T,
        "The sign is the wrong way round: a better reply gets more.": lambda r: -leave_one_out(r),
    },
)


def is_pushed(ratio, advantage):
    return (advantage > 0 and ratio < 1.2) or (advantage < 0 and ratio > 0.8)


IS_PUSHED = Exercise(
    is_pushed,
    lesson="The clip stops only a move that has gone far enough in the direction that the loss "
    "wants.",
    cases={
        "Between 0.8 and 1.2 the clip does nothing.": (1.1, 1.0),
        "A bad token is pushed too: downwards.": (0.9, -1.0),
        "This good token has risen by more than 20% already.": (1.3, 0.5),
        "This bad token has fallen by more than 20% already.": (0.7, -0.5),
        "This good token has become less likely. Which term does the min take?": (0.7, 2.0),
        "This bad token has become more likely. Which term does the min take?": (1.3, -2.0),
        "With an advantage of 0, the loss is 0 at every ratio.": (1.0, 0.0),
    },
)
