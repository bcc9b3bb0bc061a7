"""Solutions and hints for *Games and credit*."""

from statistics import fmean

from workbench.course import Exercise


def most_wins(opening, numbers, guesses):
    findable = 2 ** (guesses - 1) - 1  # On one side, with the guesses that are left.
    return 1 + min(opening - 1, findable) + min(numbers - opening, findable)


MOST_WINS = Exercise(
    most_wins,
    lesson="Opening with 3 or 5 costs only one game in 7, and that is why a run can settle there.",
    cases={
        "Count the opening itself, and the secrets that you can still find on each side.": (
            4,
            7,
            3,
        ),
        "Two more guesses cannot find all four of the numbers above 3.": (3, 7, 3),
        "No secret lies below 1.": (1, 7, 3),
        "Each further guess finds one number, and leaves two sides to search.": (20, 100, 5),
        "With one guess, only the opening wins.": (2, 7, 1),
    },
    mistakes={
        "The opening guess can win too.": lambda *case: most_wins(*case) - 1,
        "The opening uses up one of the guesses.": lambda o, n, g: most_wins(o, n, g + 1),
        "That is for the best opening. This one may leave few numbers on one side.": (
            lambda o, n, g: min(n, 2**g - 1)
        ),
        "Return the number of secrets, and not their share.": lambda o, n, g: (
            most_wins(o, n, g) / n
        ),
    },
)


def turn_credit(episodes, t):
    own, *others = (sum(rewards[t:]) for rewards in episodes if len(rewards) > t)
    return own - sum(others) / len(others)


def _first_less_others(returns):
    return returns[0] - fmean(returns[1:])


_GAMES = [[-0.25, -0.25, 1], [1], [-0.5, 1], [-0.25, -0.5, -0.25]]
TURN_CREDIT = Exercise(
    turn_credit,
    lesson='This is wb.credit.by_turn. Train with it by passing credit="turn".',
    cases={
        "At turn 0, compare the first episode's total with the mean of the others'.": (_GAMES, 0),
        "Count the rewards from turn t on, in the episodes that have a turn t.": (_GAMES, 1),
        "Only one other episode came this far.": (_GAMES, 2),
    },
    mistakes={
        "The episode is in its own baseline, which shrinks its credit. Use only the others.": (
            lambda games, t: sum(games[0][t:]) - fmean(sum(g[t:]) for g in games if g[t:])
        ),
        "You count rewards from before turn t, which this move could not change.": (
            lambda games, t: _first_less_others([sum(g) for g in games if g[t:]])
        ),
        "You count only this turn's reward, so a move gets nothing for the win that it sets up.": (
            lambda games, t: _first_less_others([g[t] for g in games if g[t:]])
        ),
        "Episodes that were over before turn t count as 0 in your baseline. Leave them out.": (
            lambda games, t: _first_less_others([sum(g[t:]) for g in games])
        ),
    },
)
