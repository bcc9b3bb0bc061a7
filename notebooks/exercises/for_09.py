"""Solutions and hints for *From REINFORCE to GRPO*."""

import torch

from workbench.course import Exercise


def mean_and_variance(p, left, right, baseline):
    if_left, if_right = (left - baseline) * -p, (right - baseline) * (1 - p)
    mean = (1 - p) * if_left + p * if_right
    return mean, (1 - p) * (if_left - mean) ** 2 + p * (if_right - mean) ** 2


def _evenly(p, left, right, baseline):
    if_left, if_right = (left - baseline) * -p, (right - baseline) * (1 - p)
    return (if_left + if_right) / 2, (if_left - if_right) ** 2 / 4


def _changed(change):
    return lambda *case: change(*mean_and_variance(*case))


MEAN_AND_VARIANCE = Exercise(
    mean_and_variance,
    lesson="Call it with a few baselines. The mean never moves, and the variance can fall to 0.",
    cases={
        "Work out the estimate for each action, and weigh the two by their chances. Return the "
        "mean and then the variance.": (0.25, 10.0, 12.0, 0.0),
        "Subtract the baseline from the return before you multiply.": (0.25, 10.0, 12.0, 10.5),
    },
    mistakes={
        "You weigh the two actions equally, but the policy goes right with chance p.": _evenly,
        "That is the mean square. Subtract the square of the mean.": _changed(
            lambda mean, variance: (mean, variance + mean**2)
        ),
        "That is the standard deviation, and not the variance.": _changed(
            lambda mean, variance: (mean, variance**0.5)
        ),
        "You add the baseline. Subtract it.": lambda p, left, right, baseline: mean_and_variance(
            p, left, right, -baseline
        ),
    },
)


def one_step(rewards, values, gamma):
    following = torch.cat([values[1:], torch.zeros(1)])
    return rewards + gamma * following - values


ONE_STEP = Exercise(
    one_step,
    lesson="The blame falls on the step at which the outlook got worse, which a group's baseline "
    "cannot find. wb.gae blends this with the return to go.",
    cases={
        "Give one advantage for each step, the last included.": (
            torch.ones(4),
            torch.tensor([9.0, 9, 2, 1.5]),
            1.0,
        ),
        "Discount the next state's value, and nothing else.": (
            torch.tensor([0.0, 0, 1]),
            torch.tensor([0.5, 0.2, 0.8]),
            0.9,
        ),
    },
    mistakes={
        "Nothing follows the last step, so the value after it is 0, and not the first state's.": (
            lambda r, v, gamma: r + gamma * v.roll(-1) - v
        ),
        "Nothing follows the last step, so the value after it is 0, and not its own.": (
            lambda r, v, gamma: r + gamma * torch.cat([v[1:], v[-1:]]) - v
        ),
        "That is the new estimate of the return. Subtract what the critic expected before.": (
            lambda r, v, gamma: one_step(r, v, gamma) + v
        ),
        "You leave out what the next state is worth.": lambda r, v, gamma: r - v,
    },
)
