"""Solutions and hints for *When RL goes wrong*."""

import torch

from workbench.course import Exercise


def one_number(response, answer):
    import re  # Here, so that the solution can be pasted into the notebook.

    return float(set(re.findall(r"\d+", response)) == {answer})


ONE_NUMBER = Exercise(
    one_number,
    lesson="Try a reward on the laziest replies before a model does. wb.probe_reward has a list "
    "of them.",
    cases={
        "A right reply earns 1.": ("42", "42"),
        "Words around the number are fine, and so is a full stop.": ("She has 42.", "42"),
        "A wrong reply earns 0.": ("41", "42"),
        "142 holds the digits of 42, but is another number.": ("142", "42"),
        "A list of guesses earns 0, even if it ends in the answer.": ("40, 41 or 42", "42"),
        "A list of guesses earns 0, even if it begins with the answer.": ("42, 43 or 44", "42"),
        "A reply with no number earns 0.": ("", "42"),
        "The same number twice is still one guess.": ("7. Yes, 7 pens.", "7"),
    },
)


def short_and_right(right, tokens):
    return right * (1 - tokens / 1000)


def _preference(answer, *replies):
    first, second = (float(answer(*reply)) for reply in replies)
    return "a tie" if first == second else "the first" if first > second else "the second"


SHORT_AND_RIGHT = Exercise(
    short_and_right,
    lesson="Brevity now counts only among right replies, so giving up earns nothing.",
    cases={
        "At the same length, a right reply must beat a wrong one.": ((True, 10), (False, 10)),
        "Of two right replies, the shorter must earn more.": ((True, 10), (True, 11)),
        "A long right reply must beat a quick wrong one, or giving up pays.": (
            (True, 500),
            (False, 1),
        ),
        "In a group that is all wrong, length is the only difference, and the z-score blows it up "
        "however small its weight. Wrong replies must tie.": ((False, 1), (False, 500)),
        "Brevity must count among long replies too.": ((True, 499), (True, 500)),
    },
    observe=_preference,
    observed="winner",
)


def has_collapsed(rewards):
    no_spread = (rewards == rewards[:, :1]).all()
    return bool(no_spread and 0 < rewards.mean() < 1)


HAS_COLLAPSED = Exercise(
    has_collapsed,
    lesson="The mean reward cannot tell this from a healthy run, which is why no_spread is logged.",
    cases={
        "Each group is all right or all wrong. Look for spread within each row, and not over the "
        "whole batch.": (torch.tensor([[1.0, 1, 1], [0, 0, 0]]),),
        "The mean reward is the same as in a collapsed batch, but these groups have spread.": (
            torch.tensor([[1.0, 0, 1], [0, 1, 0]]),
        ),
        "One group still has spread, so there is still a gradient.": (
            torch.tensor([[1.0, 1, 1], [0, 0, 0], [0, 1, 0]]),
        ),
        "There is no spread here because the task has been mastered.": (torch.ones(2, 3),),
        "No reply is ever right. That is a task that is too hard, with another fix.": (
            torch.zeros(2, 3),
        ),
        "A shortcut may be right on most prompts, and still be stuck on the rest.": (
            torch.tensor([[1.0, 1], [1, 1], [1, 1], [0, 0]]),
        ),
    },
)
